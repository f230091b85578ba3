"""What defines a run. It is fixed at the start, and a resumed run may not contradict it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import msgspec

from edgesod.data.datasets import Dataset
from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError
from edgesod.files import sha256
from edgesod.models.registry import Network, find_network
from edgesod.training.recipes import Recipe, make_recipe


@dataclass(frozen=True)
class Settings:
    network: Network
    preprocessing: Preprocessing
    images: str
    recipe: Recipe

    def to_json(self) -> dict[str, Any]:
        return {
            "model": self.network.name,
            "size": self.network.size,
            "options": dict(self.network.options),
            "preprocessing": asdict(self.preprocessing),
            "images": self.images,
            "recipe": msgspec.to_builtins(self.recipe),
        }

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> "Settings":
        network = find_network(stored["model"], stored["size"], stored["options"])
        preprocessing = Preprocessing.from_json(stored["preprocessing"])
        return cls(network, preprocessing, stored["images"], make_recipe(stored["recipe"]))

    def check_unchanged(self, run: Path, given: Mapping[str, Any], recipe_values: Mapping[str, Any]) -> None:
        """`given` holds the model, size, options, input size and images of a call; None means unsaid."""
        network, recipe = self.network, msgspec.structs.asdict(self.recipe)
        began: dict[str, Any] = {"model": network.name, "size": network.size, "input size": self.preprocessing.size}
        began |= {"options": network.options, "images": self.images, **recipe}
        options = find_network(network.name, network.size, {**network.options, **(given["options"] or {})}).options
        now = {**given, "options": options, **msgspec.structs.asdict(make_recipe(recipe | dict(recipe_values)))}
        for name, value in began.items():
            if now[name] not in (None, value):
                raise InputError(f"The run in {run} began with {name} {value}, and cannot resume with {now[name]}.")


def describe_images(dataset: Dataset) -> str:
    names = [sample.image.stem for sample in (*dataset.validation, *dataset.train)]
    return f"{len(names)} ({sha256(ascii(names).encode())[:8]})"

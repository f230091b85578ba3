"""What defines a run. It is fixed at the start, and a resumed run may not contradict it."""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from edgesod.data.datasets import Dataset
from edgesod.errors import InputError, require_between
from edgesod.files import sha256
from edgesod.training.recipes import RECIPES, Recipe

#: The share of the recipe's learning rates that trained weights get.
FINE_TUNING_RATE = 0.25


@dataclass(frozen=True)
class Settings:
    model: str
    size: str
    epochs: int
    batch: int
    images: str
    seed: int = 0
    fine_tuning: bool = False

    def __post_init__(self) -> None:
        require_between("--epochs", self.epochs, 1, 100_000)
        require_between("--batch", self.batch, 1, 4096)
        require_between("--seed", self.seed, 0, 2**32)

    @property
    def recipe(self) -> Recipe:
        usual, share = RECIPES[self.model, self.size], FINE_TUNING_RATE if self.fine_tuning else 1
        rates: dict[str, Any] = {"rate": usual.rate * share, "backbone_rate": usual.backbone_rate * share}
        return replace(usual, epochs=self.epochs, batch=self.batch, **rates)


def describe_images(dataset: Dataset) -> str:
    names = [sample.image.stem for sample in (*dataset.validation, *dataset.train)]
    return f"{len(names)} ({sha256(ascii(names).encode())[:8]})"


def new_settings(model: str, size: str, given: dict[str, Any]) -> Settings:
    """The recipe's settings, with whatever in `given` is not None."""
    recipe = RECIPES[model, size]
    usual: dict[str, Any] = {"model": model, "size": size, "epochs": recipe.epochs, "batch": recipe.batch}
    return Settings(**usual | {name: value for name, value in given.items() if value is not None})


def check_unchanged(run: Path, settings: Settings, input_size: tuple[int, int], given: dict[str, Any]) -> None:
    for name, began in (asdict(settings) | {"input size": input_size}).items():
        if given.get(name) not in (None, began):
            raise InputError(f"The run in {run} began with {name} {began}, and cannot resume with {given[name]}.")

"""The known networks. Listing them needs no PyTorch; a network's module is imported when it is built."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from edgesod.bundle import describe
from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError, require_known
from edgesod.files import packaged

if TYPE_CHECKING:
    from torch import nn

MAX_SIDE = 2048
#: The size of a user's own network, and its options.
CUSTOM, CUSTOM_OPTIONS = "custom", ("mean", "std", "output", "probabilities")
#: A normalisation's count of batches, which changes nothing.
COUNTER = "num_batches_tracked"


@dataclass(frozen=True)
class Network:
    name: str
    size: str
    #: For training from scratch, and for the authors' checkpoints. Ours carry their own.
    preprocessing: Preprocessing
    #: Each side of the input must be a multiple of this.
    multiple: int
    #: The values that each option may take, the default first.
    choices: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: The options that are not at their default.
    options: Mapping[str, str] = field(default_factory=dict)
    #: A custom network that was passed as an object, and not by its factory's name.
    module: "nn.Module | None" = field(default=None, compare=False)

    def __str__(self) -> str:
        return describe(self.name, self.size, self.options)

    @property
    def shipped_weights(self) -> Path:
        """Where the trained weights are, for a network that ships with some."""
        return Path(__file__).parent / "weights" / f"{self.name}-{self.size}.safetensors"

    @property
    def shipped_record(self) -> Path:
        return packaged("calibration") / f"{self.name}-{self.size}.safetensors"

    def check_named(self, model: object, file: object) -> None:
        """A file alone never has code imported."""
        if self.size == CUSTOM and model is None:
            raise InputError(f"{file} is for a custom network. To import its code, pass --model {self.name}")

    def check_input_size(self, *sides: int) -> None:
        if self.size == CUSTOM and not any(sides):
            raise InputError(f"Pass --input-size: the side of the images that {self.name} was trained on.")
        for side in sides:
            if side % self.multiple or not 2 * self.multiple <= side <= MAX_SIDE:
                below = min(max(side // self.multiple, 2), MAX_SIDE // self.multiple - 1) * self.multiple
                raise InputError(
                    f"{self} takes sides that are multiples of {self.multiple}, from {2 * self.multiple} to "
                    f"{MAX_SIDE}, not {side}. The nearest are {below} and {below + self.multiple}."
                )

    def build(self, input_size: tuple[int, int], pretrained_backbone: bool = False) -> "nn.Module":
        """A new network; with `pretrained_backbone`, timm downloads ImageNet weights for its backbone."""
        self.check_input_size(*input_size)
        if self.size == CUSTOM:
            from edgesod.models.custom import build_custom

            return build_custom(self.name, self.module, self.options)
        options = {key: values[0] for key, values in self.choices.items()} | dict(self.options)
        return import_module(f"edgesod.models.{self.name}").build(self.size, input_size, pretrained_backbone, **options)


_UDCNET_CHOICES = {
    "backbone": ("resnet50", "pvtv2"),
    "width": ("128", "32", "64", "96", "160", "192", "224", "256"),
    "fpsa": ("released", "paper"),
}
_EORSSD_STATISTICS = (0.3412, 0.3798, 0.3583), (0.1148, 0.1042, 0.0990)

NETWORKS = (
    Network("pcfnet", "edge", Preprocessing(320, 320), 32, {"kernels": ("dense", "separable")}),
    Network("pcfnet", "paper", Preprocessing(224, 224), 16),
    Network("udcnet", "edge", Preprocessing(320, 320), 32),
    Network("udcnet", "paper", Preprocessing(352, 352), 32, _UDCNET_CHOICES),
    Network("dpuformer", "edge", Preprocessing(320, 320), 32),
    Network("dpuformer", "paper", Preprocessing(352, 352), 32),
    Network("dafnet", "edge", Preprocessing(320, 320), 32),
    Network("dafnet", "paper", Preprocessing(224, 224, *_EORSSD_STATISTICS), 16, {"backbone": ("vgg16", "res2net50")}),
    Network("gcrnet", "edge", Preprocessing(320, 320), 32),
    Network("gcrnet", "paper", Preprocessing(256, 256), 32),
)


def custom_options(
    mean: Sequence[float] | None, std: Sequence[float] | None, output: int | str | None, probabilities: bool
) -> dict[str, object]:
    """How to feed and read a custom network, as its options."""
    numbers = {
        key: ",".join(map(str, values)) for key, values in {"mean": mean, "std": std}.items() if values is not None
    }
    return {
        **numbers,
        **({} if output is None else {"output": output}),
        **({"probabilities": "yes"} if probabilities else {}),
    }


def _custom(model: "str | nn.Module", options: dict[str, str]) -> Network:
    """Its input size is zero until the user gives one."""
    preprocessing = Preprocessing(0, 0)
    for key, value in options.items():
        require_known("option", key, CUSTOM_OPTIONS)
        if key in ("mean", "std"):
            parts = value.split(",") * (1 if "," in value else 3)
            numbers = tuple(float(part) if re.fullmatch(r"-?[\d.]+(e-\d+)?", part) else math.nan for part in parts)
            if len(numbers) != 3 or not all((-1 if key == "mean" else 0) < number <= 1 for number in numbers):
                raise InputError(
                    f"--{key} takes one number or three, for RGB in 0..1, such as 0.5,0.5,0.5. Not {value}."
                )
            preprocessing = replace(preprocessing, **{key: numbers})  # type: ignore[arg-type]
    if isinstance(model, str):
        return Network(model, CUSTOM, preprocessing, 1, options=options)
    return Network(type(model).__name__, CUSTOM, preprocessing, 1, options=options, module=model)


def is_custom(model: "str | nn.Module | None") -> bool:
    return ":" in model if isinstance(model, str) else model is not None


def find_network(name: "str | nn.Module", size: str | None, options: Mapping[str, object] | None = None) -> Network:
    chosen = {key: str(value) for key, value in sorted((options or {}).items())}
    if not isinstance(name, str) or is_custom(name):
        require_known("size", size or CUSTOM, [CUSTOM])
        return _custom(name, chosen)
    require_known("model", name, [*dict.fromkeys(network.name for network in NETWORKS), "package.module:factory"])
    if foreign := sorted(chosen.keys() & CUSTOM_OPTIONS):
        raise InputError(f"--{foreign[0]} is for a network of your own. {name} knows its own.")
    size = size or "edge"
    sizes = {network.size: network for network in NETWORKS if network.name == name}
    require_known("size", size, sizes)
    network = sizes[size]
    if chosen and not network.choices:
        raise InputError(f"{network} takes no --option. `edgesod models` lists the networks that do.")
    for key, value in chosen.items():
        require_known("option", key, network.choices)
        require_known(key, value, network.choices[key])
    # Res2Net halves the image once more than VGG does.
    multiple = 32 if chosen.get("backbone") == "res2net50" else network.multiple
    return replace(network, multiple=multiple, options={k: v for k, v in chosen.items() if v != network.choices[k][0]})

"""The known networks. Listing them needs no PyTorch; a network's module is imported when it is built."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING

from edgesod.errors import InputError, require_known

if TYPE_CHECKING:
    from torch import nn

MAX_SIDE = 2048
_PACKAGE = Path(__file__).parents[1]


@dataclass(frozen=True)
class Network:
    name: str
    size: str
    input_size: int
    #: Each side of the input must be a multiple of this.
    multiple: int

    def __str__(self) -> str:
        return f"{self.name} ({self.size})"

    @property
    def shipped_weights(self) -> Path:
        """Where the trained weights are, for a network that ships with some."""
        return _PACKAGE / "models" / "weights" / f"{self.name}-{self.size}.safetensors"

    @property
    def shipped_record(self) -> Path:
        """The wheel carries calibration/ inside the package; a checkout has it beside the package."""
        root = _PACKAGE if (_PACKAGE / "calibration").is_dir() else _PACKAGE.parent
        return root / "calibration" / f"{self.name}-{self.size}.safetensors"

    def check_input_size(self, *sides: int) -> None:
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
        net: nn.Module = import_module(f"edgesod.models.{self.name}").build(self.size, input_size, pretrained_backbone)
        return net


NETWORKS = (
    Network("pcfnet", "edge", input_size=224, multiple=32),
    Network("pcfnet", "paper", input_size=224, multiple=16),
)


def find_network(name: str, size: str) -> Network:
    require_known("model", name, dict.fromkeys(network.name for network in NETWORKS))
    sizes = {network.size: network for network in NETWORKS if network.name == name}
    require_known("size", size, sizes)
    return sizes[size]

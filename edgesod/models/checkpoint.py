"""Weights on disk: a safetensors file whose header names its network, size and preprocessing."""

import hashlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError, some
from edgesod.files import PathLike, write_whole
from edgesod.models.registry import Network, find_network
from edgesod.tensorfile import Arrays, is_safetensors, pack_arrays, read_arrays

if TYPE_CHECKING:
    from torch import nn

FORMAT_VERSION = 1
SHIPPED = "shipped"


@dataclass(frozen=True)
class Checkpoint:
    network: Network
    preprocessing: Preprocessing
    tensors: Arrays
    #: How the weights came to be: data, epoch, validation score, credit.
    notes: dict[str, Any] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Identifies the values, whatever the file's header or float width."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(name.encode())
            digest.update(self.tensors[name].astype(np.float32).tobytes())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        header = {
            "model": self.network.name,
            "size": self.network.size,
            "options": dict(self.network.options),
            "preprocessing": asdict(self.preprocessing),
            "notes": self.notes,
        }
        write_whole(path, pack_arrays("checkpoint", FORMAT_VERSION, header, self.tensors))

    @classmethod
    def read(cls, path: Path, model: str | None = None) -> "Checkpoint":
        """Our own file, or a state dict from the authors' code. `model` is only a hint at what that is for."""
        if path.is_file() and not is_safetensors(path):
            from edgesod.models.released import read_released

            network, tensors = read_released(path, model)
            checkpoint = cls(network, network.preprocessing, tensors, {"source": "a state dict in the released names"})
        else:
            header, tensors = read_arrays(path, "checkpoint", FORMAT_VERSION)
            network = find_network(header["model"], header["size"], header.get("options"))
            checkpoint = cls(network, Preprocessing.from_json(header["preprocessing"]), tensors, header["notes"])
        if spoiled := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
            raise InputError(f"{path} holds NaN or infinite values, first in {spoiled[0]}.")
        return checkpoint

    def load_into(self, net: "nn.Module") -> None:
        import torch

        wanted = {name: tuple(tensor.shape) for name, tensor in net.state_dict().items()}
        stored = {name: tensor.shape for name, tensor in self.tensors.items()}
        if wrong := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
            raise InputError(
                f"These weights do not fit {self.network}: tensors are missing, extra or of another "
                f"shape: {some(wrong)}."
            )
        net.load_state_dict({name: torch.tensor(tensor) for name, tensor in self.tensors.items()})


def weights_of(net: "nn.Module") -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in net.state_dict().items()}


def find_weights(
    model: str | None, size: str | None, weights: PathLike | None, options: Mapping[str, object] | None = None
) -> tuple[Network, Checkpoint | None]:
    """The network meant, and its weights: a file, `SHIPPED`, or None. A file supplies what is not named."""
    if weights is None or weights == SHIPPED:
        if model is None:
            raise InputError("Name a network with --model, or pass a checkpoint with --weights.")
        network = find_network(model, size or "edge", options)
        if weights is None:
            return network, None
        if not network.shipped_weights.exists():
            raise InputError(
                f"No weights ship for {network}. Pass --weights FILE, or --untrained (weights=None) to time it only."
            )
        weights = network.shipped_weights
    checkpoint = Checkpoint.read(Path(weights), model)
    own = checkpoint.network
    named = find_network(model or own.name, size or own.size)
    if (named.name, named.size) == (own.name, own.size):
        named = find_network(own.name, own.size, {**own.options, **(options or {})})
    if named != own:
        raise InputError(f"{weights} holds weights for {own}, not for {named}.")
    return named, checkpoint

"""Weights on disk: a safetensors file whose header names its network, size and preprocessing."""

import hashlib
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError
from edgesod.files import PathLike, write_whole
from edgesod.models.registry import Network, find_network
from edgesod.tensorfile import Arrays, pack_arrays, read_arrays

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
            "preprocessing": asdict(self.preprocessing),
            "notes": self.notes,
        }
        write_whole(path, pack_arrays("checkpoint", FORMAT_VERSION, header, self.tensors))

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        header, tensors = read_arrays(path, "checkpoint", FORMAT_VERSION)
        if spoiled := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
            raise InputError(f"{path} holds NaN or infinite values, first in {spoiled[0]}.")
        network = find_network(header["model"], header["size"])
        return cls(network, Preprocessing.from_json(header["preprocessing"]), tensors, header["notes"])

    def load_into(self, net: "nn.Module") -> None:
        import torch

        wanted = {name: tuple(tensor.shape) for name, tensor in net.state_dict().items()}
        stored = {name: tensor.shape for name, tensor in self.tensors.items()}
        if wrong := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
            raise InputError(
                f"These weights do not fit {self.network}: {len(wrong)} tensors are missing, extra or of another "
                f"shape, such as {', '.join(wrong[:3])}."
            )
        net.load_state_dict({name: torch.tensor(tensor) for name, tensor in self.tensors.items()})


def weights_of(net: "nn.Module") -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in net.state_dict().items()}


def find_weights(model: str | None, size: str | None, weights: PathLike | None) -> tuple[Network, Checkpoint | None]:
    """The network meant, and its weights: a file, `SHIPPED`, or None. A file supplies what is not named."""
    if weights is None or weights == SHIPPED:
        if model is None:
            raise InputError("Name a network with --model, or pass a checkpoint with --weights.")
        network = find_network(model, size or "edge")
        if weights is None:
            return network, None
        if not network.shipped_weights.exists():
            raise InputError(
                f"No weights ship for {network}. Pass --weights FILE, or --untrained (weights=None) to time it only."
            )
        weights = network.shipped_weights
    checkpoint = Checkpoint.read(Path(weights))
    named = find_network(model or checkpoint.network.name, size or checkpoint.network.size)
    if named != checkpoint.network:
        raise InputError(f"{weights} holds weights for {checkpoint.network}, not for {named}.")
    return named, checkpoint

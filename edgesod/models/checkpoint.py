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
from edgesod.models.registry import COUNTER, CUSTOM, Network, find_network, is_custom
from edgesod.tensorfile import Arrays, is_ours, is_safetensors, pack_arrays, read_arrays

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
    #: From quantization-aware training: the largest magnitude that each layer's input keeps, by the layer's path.
    ranges: dict[str, float] = field(default_factory=dict)

    @property
    def digest(self) -> str:
        """Identifies the values, whatever the file's header or float width."""
        digest = hashlib.sha256()
        for name in sorted(self.tensors):
            digest.update(name.encode())
            digest.update(self.tensors[name].astype("c8" if np.iscomplexobj(self.tensors[name]) else "f4").tobytes())
        return digest.hexdigest()

    def save(self, path: Path) -> None:
        header = {
            "model": self.network.name,
            "size": self.network.size,
            "options": dict(self.network.options),
            "preprocessing": asdict(self.preprocessing),
            "notes": self.notes,
            "ranges": self.ranges,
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
            preprocessing = Preprocessing.from_json(header["preprocessing"])
            checkpoint = cls(network, preprocessing, tensors, header["notes"], header.get("ranges", {}))
        if spoiled := [name for name, tensor in tensors.items() if not np.isfinite(tensor).all()]:
            raise InputError(f"{path} holds NaN or infinite values, first in {spoiled[0]}.")
        return checkpoint

    def load_into(self, net: "nn.Module") -> None:
        import torch

        wanted = {name: tuple(tensor.shape) for name, tensor in net.state_dict().items() if COUNTER not in name}
        stored = {name: tensor.shape for name, tensor in self.tensors.items() if COUNTER not in name}
        if wrong := sorted(name for name in wanted.keys() | stored.keys() if wanted.get(name) != stored.get(name)):
            raise InputError(
                f"These weights do not fit {self.network}: tensors are missing, extra or of another "
                f"shape: {some(wrong)}."
            )
        net.load_state_dict({name: torch.tensor(tensor) for name, tensor in self.tensors.items()}, strict=False)


def weights_of(net: "nn.Module") -> Arrays:
    from edgesod.models.state_dicts import as_arrays

    return as_arrays(net.state_dict())


def _foreign_weights(network: Network, weights: PathLike) -> Checkpoint:
    """A custom network's state dict: in a file or, for `SHIPPED`, in the module that was passed."""
    from edgesod.models.state_dicts import as_arrays, read_state

    if weights != SHIPPED:
        return Checkpoint(network, network.preprocessing, as_arrays(read_state(Path(weights))))
    if network.module is None:
        raise InputError(f"Pass the weights of {network.name} as --weights FILE, or --untrained to time it only.")
    return Checkpoint(network, network.preprocessing, weights_of(network.build((2, 2))))


def find_weights(
    model: "str | nn.Module | None",
    size: str | None,
    weights: PathLike | None,
    options: Mapping[str, object] | None = None,
) -> tuple[Network, Checkpoint | None]:
    """The network meant, and its weights: a file, `SHIPPED`, or None. A file supplies what is not named."""
    if model is not None and is_custom(model) and weights is not None and not is_ours(Path(weights)):
        network = find_network(model, size, options)
        return network, _foreign_weights(network, weights)
    if weights is None or weights == SHIPPED:
        if model is None:
            raise InputError("Name a network with --model, or pass a checkpoint with --weights.")
        network = find_network(model, size, options)
        if weights is None:
            return network, None
        if not network.shipped_weights.exists():
            raise InputError(
                f"No weights ship for {network}. Pass --weights FILE, or --untrained (weights=None) to time it only."
            )
        weights = network.shipped_weights
    checkpoint = Checkpoint.read(Path(weights), model if isinstance(model, str) else None)
    own = checkpoint.network
    own.check_named(model, weights)
    named = find_network(
        own.name if model is None else model, size or (None if is_custom(model) or own.size == CUSTOM else own.size)
    )
    if (named.name, named.size) == (own.name, own.size):
        named = find_network(own.name, own.size, {**own.options, **(options or {})})
    if named != own:
        raise InputError(f"{weights} holds weights for {own}, not for {named}.")
    return named, checkpoint

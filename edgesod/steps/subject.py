"""The network that an export is about, ready to run in PyTorch."""

from dataclasses import dataclass

from edgesod.bundle import Bundle
from edgesod.compiler.capture import Probability
from edgesod.errors import InputError
from edgesod.files import PathLike
from edgesod.models.checkpoint import SHIPPED, Checkpoint, find_weights
from edgesod.models.factory import InputSize, assemble_repeatably
from edgesod.models.registry import CUSTOM, Network
from edgesod.runtime.predictor import Predictor
from edgesod.steps.compile import TorchBackend


@dataclass(frozen=True)
class Subject:
    network: Network
    #: None for untrained weights.
    checkpoint: Checkpoint | None
    module: Probability
    reference: Predictor

    @classmethod
    def of(cls, network: Network, checkpoint: Checkpoint | None, input_size: InputSize, batch: int) -> "Subject":
        net, preprocessing = assemble_repeatably(network, checkpoint, input_size)
        backend = TorchBackend(module := Probability(net), (batch, 3, *preprocessing.size))
        return cls(network, checkpoint, module, Predictor(backend, preprocessing))

    @classmethod
    def behind(cls, bundle: Bundle, weights: PathLike | None) -> "Subject":
        """What `bundle` was exported from: `weights`, or the shipped ones."""
        manifest = bundle.manifest
        if manifest["size"] == CUSTOM:
            raise InputError(f"{bundle.path} holds a custom network, and code that a bundle names is never imported.")
        source = (weights or SHIPPED) if manifest["trained"] else None
        network, checkpoint = find_weights(manifest["model"], manifest["size"], source, manifest["options"])
        if checkpoint and checkpoint.digest != manifest["weights"]["digest"]:
            raise InputError(f"{bundle.path} was exported from other weights than {source}. Pass those as --weights.")
        return cls.of(network, checkpoint, bundle.preprocessing.size, manifest["batch"])

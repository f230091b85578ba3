"""Putting a network, its weights and its preprocessing together."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn

from edgesod.data.preprocess import Preprocessing
from edgesod.errors import InputError
from edgesod.files import PathLike
from edgesod.models.checkpoint import SHIPPED, Checkpoint, find_weights, weights_of
from edgesod.models.registry import Network
from edgesod.models.released import load_released_backbone
from edgesod.tensorfile import is_safetensors

InputSize = int | tuple[int, int] | None


def sides(input_size: int | tuple[int, int]) -> tuple[int, int]:
    return (input_size, input_size) if isinstance(input_size, int) else input_size


def assemble(
    network: Network, checkpoint: Checkpoint | None, input_size: InputSize = None, pretrained_backbone: bool = False
) -> tuple[nn.Module, Preprocessing]:
    preprocessing = checkpoint.preprocessing if checkpoint else network.preprocessing
    if input_size is not None:
        height, width = sides(input_size)
        preprocessing = replace(preprocessing, height=height, width=width)
    net = network.build(preprocessing.size, pretrained_backbone and not checkpoint)
    if checkpoint:
        checkpoint.load_into(net)
    return net, preprocessing


def assemble_repeatably(
    network: Network, checkpoint: Checkpoint | None, input_size: InputSize
) -> tuple[nn.Module, Preprocessing]:
    """Without a checkpoint, the random weights are the same each time. The caller's generator is left as it was."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return assemble(network, checkpoint, input_size)


def load_backbone(net: nn.Module, network: Network, source: PathLike) -> None:
    """Take the backbone of a checkpoint, of `network`'s shipped one, or of the authors' pretrained encoder."""
    if source != SHIPPED and Path(source).is_file() and not is_safetensors(Path(source)):
        load_released_backbone(net, network, Path(source))
        return
    donor, checkpoint = find_weights(network.name if source == SHIPPED else None, network.size, source)
    assert checkpoint is not None
    own, given = (
        {key: tensor for key, tensor in tensors.items() if key.startswith("backbone.")}
        for tensors in (weights_of(net), checkpoint.tensors)
    )
    if not own or {key: tensor.shape for key, tensor in own.items()} != {
        key: tensor.shape for key, tensor in given.items()
    }:
        raise InputError(f"{source} holds {donor}, whose backbone is not that of {network}.")
    replace(checkpoint, network=network, tensors=weights_of(net) | given).load_into(net)


def create_model(
    name: str,
    size: str | None = None,
    weights: PathLike | None = SHIPPED,
    input_size: InputSize = None,
    options: Mapping[str, object] | None = None,
) -> nn.Module:
    """A network as a PyTorch module: normalised N×3×H×W in, and after `.eval()` N×1×H×W logits out.

    `weights` is a checkpoint's path, None for random weights, or by default the shipped ones. `size` defaults to
    the checkpoint's, else to "edge". `input_size` is one side, or (height, width). `options` picks a
    variant, such as {"backbone": "pvtv2"}.
    """
    return assemble(*find_weights(name, size, weights, options), input_size)[0]

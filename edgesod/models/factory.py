"""Putting a network, its weights and its preprocessing together."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from torch import nn

from edgesod.data.preprocess import Preprocessing
from edgesod.files import PathLike
from edgesod.models.checkpoint import SHIPPED, Checkpoint, find_weights
from edgesod.models.registry import Network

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

"""How a network ends: its heads, and what it hands to the loss."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor, nn

from edgesod.models.layers import conv, resize


class Supervised(NamedTuple):
    """A network's output in training mode. Each list runs from fine to coarse; `logits[0]` is the prediction."""

    logits: Sequence[Tensor]
    edges: Sequence[Tensor] = ()
    congruency: Tensor | None = None


def supervised(
    image: Tensor, logits: Sequence[Tensor], edges: Sequence[Tensor] = (), *, light: bool, align_corners: bool
) -> Supervised:
    """The maps at the sizes where they are scored: the image's or, for a light network's side maps, a quarter."""
    side_size = [side // 4 if light else side for side in image.shape[2:]]
    sides = [resize(x, side_size, align_corners) for x in logits[1:]]
    edges = [resize(x, side_size, align_corners) for x in edges]
    return Supervised([resize(logits[0], image.shape[2:], align_corners), *sides], edges)


def head(inputs: int, kernel: int, outputs: int = 1) -> nn.Module:
    """The layer that gives logits. It starts at the odds of a salient pixel, about one in twenty."""
    layer = conv(inputs, outputs, kernel)
    nn.init.constant_(layer.get_parameter("bias"), -3.0)
    return layer


def subpixel_head(inputs: int) -> nn.Module:
    """Logits at twice the map's size, 2×2 per position, which is far cheaper than running on an upsampled map."""
    return nn.Sequential(head(inputs, 1, 4), nn.PixelShuffle(2))

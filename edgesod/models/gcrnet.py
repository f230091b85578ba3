"""GCRNet, reconstructed from its paper on global context relation-guided feature aggregation.

At each of five levels, the relation of every position to a grid of keys (GCRL) weights the features, which feature
aggregation (FA) joins with the deeper level's. Multi-scale fusion (MSF) merges all levels and their side maps. The
paper gives no widths or kernel sizes; docs/networks.md lists what we chose.
"""

from dataclasses import dataclass
from functools import partial, reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models import backbones
from edgesod.models.attention import attend
from edgesod.models.layers import chain, conv, conv_bn, resize
from edgesod.models.outputs import Supervised, head, supervised
from edgesod.ops.resampling import pool_to


@dataclass(frozen=True)
class Config:
    backbone: backbones.MakeBackbone
    #: These two run from the coarsest level on. A grid is the side of the square that keys are pooled to.
    widths: tuple[int, ...]
    grids: tuple[int, ...]
    #: 1×1 reductions and heads, and deeper features convolved before they are resized.
    light: bool


PAPER = Config(backbones.resnext50, widths=(64,) * 5, grids=(8, 16, 32, 32, 32), light=False)
EDGE = Config(backbones.mobilenet, widths=(32, 32, 32, 16, 16), grids=(8, 8, 8, 8, 4), light=True)


class ContextRelation(nn.Module):
    """GCRL, with the 1×1 convolution that reads the relation: together they are attention with learnt values."""

    def __init__(self, width: int, grid: int) -> None:
        super().__init__()
        self.query, self.key = conv_bn(width, width, 1), conv_bn(width, width, 1)
        self.values = nn.Parameter(torch.randn(1, width, grid, grid))
        self.norm = nn.BatchNorm2d(width)

    def forward(self, x: Tensor) -> Tensor:
        keys = pool_to(self.key(x), [self.values.shape[-1]] * 2)
        return F.relu(self.norm(attend(self.query(x), keys, self.values.expand_as(keys))))


class Aggregation(nn.Module):
    """FA. The comments give the names in the paper's equation 4."""

    def __init__(self, deep: int, width: int, grid: int, light: bool) -> None:
        super().__init__()
        self.light = light
        block = partial(conv_bn, width, width, 3)
        first = chain(deep, (width, 3), light=True) if light else conv_bn(deep, width, 3)
        self.deep = nn.Sequential(first, block())  # W1, W2
        self.own, self.mask, self.mix, self.join, self.carry = (block() for _ in range(5))  # W3 to W7
        self.gcrl = ContextRelation(width, grid)  # with W8

    def forward(self, x: Tensor, deep: Tensor) -> Tensor:
        deep = resize(self.deep(deep), x.shape[2:]) if self.light else self.deep(resize(deep, x.shape[2:]))
        own = self.own(x)
        joined = self.join(self.mix(deep * self.mask(own)) + own)
        return torch.cat([joined, self.carry(x) * self.gcrl(x)], 1)


class MultiScaleFusion(nn.Module):
    """MSF. Its 1×1 convolution commutes with resizing, so each level's share is applied at that level's size."""

    def __init__(self, widths: tuple[int, ...], light: bool) -> None:
        super().__init__()
        self.shares = nn.ModuleList(conv(width, widths[-1], 1, bias=False) for width in widths)
        self.norm = nn.BatchNorm2d(widths[-1])
        self.head = head(widths[-1] + len(widths), 1 if light else 3)

    def forward(self, maps: list[Tensor], sides: list[Tensor]) -> Tensor:
        size = maps[-1].shape[2:]
        total = reduce(torch.add, (resize(share(x), size) for share, x in zip(self.shares, maps, strict=True)))
        return self.head(torch.cat([F.relu(self.norm(total)), *(resize(side, size) for side in sides)], 1))


class GCRNet(nn.Module):
    """Normalised N×3×H×W in; N×1×H×W logits out, or in training mode S and O1 to O5."""

    def __init__(self, config: Config, pretrained: bool) -> None:
        super().__init__()
        self.light, widths = config.light, config.widths
        self.backbone = config.backbone(pretrained)
        kernel, deep = 1 if self.light else 3, (widths[0], *(2 * width for width in widths))
        self.narrow = nn.ModuleList(conv_bn(self.backbone.channels[4 - i], widths[i], kernel) for i in range(5))
        self.fa = nn.ModuleList(Aggregation(deep[i], widths[i], config.grids[i], self.light) for i in range(5))
        self.heads = nn.ModuleList(head(2 * width, kernel) for width in widths)
        self.msf = MultiScaleFusion(widths, self.light)

    def forward(self, image: Tensor) -> Tensor | Supervised:
        maps = [narrow(x) for narrow, x in zip(self.narrow, reversed(self.backbone(image)), strict=True)]
        deep, sides = maps[0], []
        for aggregate, to_logits, x in zip(self.fa, self.heads, maps, strict=True):
            deep = aggregate(x, deep)
            sides.append(to_logits(deep))
        logits = self.msf(maps, sides)
        if self.training:
            return supervised(image, [logits, *reversed(sides)], light=self.light, align_corners=False)
        return resize(logits, image.shape[2:])


def build(size: str, input_size: tuple[int, int], pretrained_backbone: bool) -> GCRNet:
    return GCRNet({"edge": EDGE, "paper": PAPER}[size], pretrained_backbone)

"""DAFNet, from "Dense Attention Fluid Network for Salient Object Detection in Optical Remote Sensing Images".

After each backbone stage, global feature aggregation (GFA) and cascaded pyramid attention (CPA) give an attention map.
Every earlier stage's map flows into it: the dense attention fluid. A U-shaped decoder ends in a mask head and, for
training, an edge head. The paper size follows the released structure. docs/networks.md lists the departures.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models import backbones
from edgesod.models.attention import attend, bottleneck_mlp
from edgesod.models.layers import chain, conv, conv_bn, resize, spatial_max
from edgesod.models.outputs import Supervised, head, supervised


@dataclass(frozen=True)
class Config:
    backbone: backbones.MakeBackbone
    #: Pooling of GFA's keys and values, for stages 2 to 5.
    key_pooling: tuple[int, ...]
    fluid_width: int
    #: Width and middle kernel of the decoder's units, from the coarsest on.
    units: tuple[tuple[int, int], ...]
    #: Light units and heads, and attention beside the backbone, whose pretrained stages then keep their own inputs.
    light: bool


PAPER = Config(backbones.vgg16, (1, 1, 1, 1), 256, units=((768, 3), (512, 5), (384, 5), (256, 7)), light=False)
EDGE = Config(backbones.mobilenet, (8, 4, 2, 1), 16, units=((64, 3), (48, 3), (32, 3), (16, 3)), light=True)


def _pool(x: Tensor, factor: int) -> Tensor:
    return F.avg_pool2d(x, factor) if factor > 1 else x


def _plain(*sides: tuple[int, int, int]) -> nn.Sequential:
    """Convolutions (inputs, outputs, kernel) with ReLUs between them, and no bias or normalisation."""
    layers = [layer for side in sides for layer in (conv(*side, bias=False), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


class GlobalAggregation(nn.Module):
    """GFA: x + δ · attention, then a channel gate."""

    def __init__(self, channels: int, pooling: int) -> None:
        super().__init__()
        self.pooling = pooling
        self.query, self.key, self.value = (conv(channels, channels // n, 1) for n in (4, 4, 1))
        self.delta = nn.Parameter(torch.full([1], 0.1))
        self.mean, self.peak = bottleneck_mlp(channels, 4), bottleneck_mlp(channels, 4)

    def forward(self, x: Tensor) -> Tensor:
        pooled = _pool(x, self.pooling)
        x = x + self.delta * attend(self.query(x), self.key(pooled), self.value(pooled))
        return x * torch.sigmoid(self.mean(x.mean((2, 3))) + self.peak(spatial_max(x)))[:, :, None, None]


class SpatialAttention(nn.Module):
    """A map in 0..1 from the mean and the maximum over channels. Like CPA, it returns the features too."""

    def __init__(self) -> None:
        super().__init__()
        self.score = conv(2, 1, 3, bias=False)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        summary = torch.cat([x.mean(1, keepdim=True), x.max(1, keepdim=True).values], 1)
        return torch.sigmoid(self.score(summary)), x


class PyramidAttention(nn.Module):
    """CPA: spatial attention at a quarter, a half and the whole of the size, each passing its features on."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.narrow = nn.ModuleList(conv(channels, channels // n, 1) for n in (2, 4, 4))
        self.attention = nn.ModuleList(SpatialAttention() for _ in range(3))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        weight, y = self.attention[2](self.narrow[2](_pool(x, 4)))
        for level in (1, 0):
            finer = self.narrow[level](_pool(x, 2**level))
            weight, y = self.attention[level](torch.cat([finer, resize(y * (1 + weight), finer.shape[2:])], 1))
        return weight, y


def _unit(inputs: int, width: int, kernel: int, light: bool) -> nn.Sequential:
    if light:
        return chain(inputs, (width, kernel), light=True)
    narrow = width // 4
    sides = (inputs, width, 1), (width, narrow, 3), (narrow, narrow, kernel), (narrow, width, 3)
    return nn.Sequential(*(conv_bn(*side) for side in sides))


def _head(inputs: int, light: bool) -> nn.Module:
    if light:
        return chain(inputs, (inputs, 3), light=True).append(head(inputs, 1))
    return _plain((inputs, 128, 7), (128, 128, 3), (128, 32, 3), (32, 1, 1))


class DAFNet(nn.Module):
    """Normalised N×3×H×W in; N×1×H×W logits out, and in training mode the edges' logits too."""

    def __init__(self, config: Config, pretrained: bool) -> None:
        super().__init__()
        self.light = light = config.light
        backbone = config.backbone(pretrained)
        channels, width = backbone.channels, config.fluid_width
        self.gfa = nn.ModuleList(map(GlobalAggregation, channels[1:], config.key_pooling))
        self.attention = nn.ModuleList([*map(PyramidAttention, channels[1:3]), SpatialAttention(), SpatialAttention()])
        self.fluid = nn.ModuleList(
            _plain((count, width, 3), (width, width, 1 if light else 3), (width, 1, 3)) for count in (2, 3, 4)
        )
        deep = [channels[4], *(width for width, _ in config.units)]
        self.units = nn.ModuleList(
            _unit(deep[i] + channels[3 - i], *unit, light) for i, unit in enumerate(config.units)
        )
        self.mask_head, self.edge_head = _head(deep[-1], light), _head(deep[-1], light)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and not light:
                nn.init.xavier_uniform_(layer.weight)
        self.backbone = backbone

    def _encode(self, image: Tensor) -> list[Tensor]:
        maps = [x := self.backbone.stem(image)]
        weights: list[Tensor] = []
        for i, stage in enumerate(self.backbone.stages):
            x = stage(x if self.light else maps[-1])
            weight, features = self.attention[i](self.gfa[i](x))
            if weights:
                earlier = [_pool(one, one.shape[2] // weight.shape[2]) for one in reversed(weights)]
                weight = torch.sigmoid(self.fluid[i - 1](torch.cat([weight, *earlier], 1)))
            weights.append(weight)
            maps.append(features * (1 + weight))
        return maps

    def forward(self, image: Tensor) -> Tensor | Supervised:
        x, *skips = reversed(self._encode(image))
        for unit, skip in zip(self.units, skips, strict=True):
            x = unit(torch.cat([resize(x, skip.shape[2:]), skip], 1))
        if not self.light:
            x = resize(x, image.shape[2:])
        if not self.training:
            return resize(self.mask_head(x), image.shape[2:])
        return supervised(image, [self.mask_head(x)], [self.edge_head(x)], light=False, align_corners=False)


def build(size: str, input_size: tuple[int, int], pretrained_backbone: bool, **options: str) -> DAFNet:
    config = EDGE if size == "edge" else replace(PAPER, backbone=getattr(backbones, options["backbone"]))
    return DAFNet(config, pretrained_backbone)

"""DPU-Former, from "Dual-Perspective United Transformer for Object Segmentation in Optical Remote Sensing Images".

An encoder of global-local blocks gives four maps. Dense atrous pooling (DASPP) starts the decoder, whose levels each
fuse an encoder map with the deeper result by cross attention (ACFA) and strengthen its structure (SEM). The paper
size computes what the released network does. docs/networks.md lists the departures.
"""

from dataclasses import dataclass

import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn

from edgesod.models import backbones
from edgesod.models.atrous import DenseAtrous
from edgesod.models.attention import ChannelAttention, JointAttention, mix_channels
from edgesod.models.dual_perspective import Block, FourierMerge, LocalView, encoder
from edgesod.models.layers import chain, conv, depthwise, resize
from edgesod.models.outputs import Supervised, head, subpixel_head, supervised


@dataclass(frozen=True)
class Config:
    backbone: backbones.MakeBackbone
    #: For a backbone without blocks of its own: the key reduction of a block on each map from the coarsest on.
    added_blocks: tuple[int, ...]
    #: Of the decoder's levels, from the coarsest on.
    widths: tuple[int, ...]
    #: Light chains of convolutions, and a head of its own for each level.
    light: bool


PAPER = Config(encoder, added_blocks=(), widths=(128,) * 4, light=False)
EDGE = Config(backbones.mobilenet, added_blocks=(1, 2, 4), widths=(32, 32, 32, 16), light=True)


def _adapter(inputs: int, width: int, light: bool) -> nn.Module:
    return chain(inputs, (width, 1), (width, 3), (width, 1), light=light)


class Context(nn.Module):
    """DASPP."""

    def __init__(self, inputs: int, width: int, light: bool) -> None:
        super().__init__()
        self.atrous = DenseAtrous(inputs, width, (3, 6, 12, 18, 24), reads_input=False, light=light)
        self.merge = _adapter(6 * width, width, light)
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and not light:
                nn.init.normal_(layer.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        pooled, first, *dilated = self.atrous(x)
        return first + self.merge(torch.cat([pooled, *dilated], 1))


class CrossFusion(nn.Module):
    """ACFA: each map's channel attention is applied to the other's values, and merged with their local view."""

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()
        self.norm = LayerNorm2d(width, eps=1e-5)
        self.point = conv(width, width, 1)
        self.deep, self.skip = (nn.ModuleList(depthwise(width, 3, bias=False) for _ in range(3)) for _ in range(2))
        self.attention = ChannelAttention(width // 16)
        self.local = LocalView(width)
        self.fms = FourierMerge(width, light)
        self.project = nn.Sequential(*(conv(width, width, 1, bias=False) for _ in range(1 if light else 2)))

    def _view(self, x: Tensor, filters: nn.ModuleList) -> tuple[Tensor, Tensor]:
        x = self.point(x)
        query, key, value = (layer(x) for layer in filters)
        return self.attention(query, key), value

    def forward(self, deep: Tensor, skip: Tensor) -> Tensor:
        deep, skip = self.norm(deep), self.norm(skip)
        deep_attention, deep_value = self._view(deep, self.deep)
        skip_attention, skip_value = self._view(skip, self.skip)
        crossed = mix_channels(deep_attention, skip_value) + mix_channels(skip_attention, deep_value)
        # The local view is affine, so the sum of two is twice that of their mean.
        return self.project(self.fms(crossed, 2 * self.local((deep + skip) / 2)))


class StructureEnhancement(nn.Module):
    """SEM: weights features by what four dilated branches do not respond to."""

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()
        self.first = chain(width, (width, 1), light=light)
        self.branches = nn.ModuleList(chain(width, (width, 3), light=light, dilation=d) for d in (1, 3, 5, 7))
        self.merge = chain(2 * width, (width, 1), light=light, activation=None)

    def forward(self, x: Tensor) -> Tensor:
        y = self.first(x)
        first, *others = (torch.sigmoid(branch(y)) for branch in self.branches)
        return x + self.merge(torch.cat([y, (len(self.branches) - sum(others, first)) * y], 1))


class Level(nn.Module):
    def __init__(self, skip: int, deep: int, width: int, light: bool) -> None:
        super().__init__()
        self.align_corners = not light
        self.skip, self.deep = _adapter(skip, width, light), _adapter(deep, width, light)
        self.attention = JointAttention(width, 8, light)
        self.acfa = CrossFusion(width, light)
        self.sem = StructureEnhancement(width, light)
        self.bypass = chain(width, (width, 1), light=light)
        self.merge = _adapter(3 * width, width, light)

    def forward(self, skip: Tensor, deep: Tensor) -> Tensor:
        skip = self.attention(self.skip(skip))
        deep = resize(self.attention(self.deep(deep)), skip.shape[2:], self.align_corners)
        fused = skip + deep + self.acfa(deep, skip)
        return skip + self.merge(torch.cat([fused, self.bypass(skip), self.sem(fused)], 1))


class DPUFormer(nn.Module):
    """Normalised N×3×H×W in; N×1×H×W logits out, or in training mode P1 to P5."""

    def __init__(self, config: Config, pretrained: bool) -> None:
        super().__init__()
        self.light = light = config.light
        self.backbone = config.backbone(pretrained)
        channels, widths = self.backbone.channels[:0:-1], (config.widths[0], *config.widths)
        self.blocks = nn.ModuleList(Block(channels[i], r, 2, light) for i, r in enumerate(config.added_blocks))
        self.daspp = Context(channels[0], widths[0], light)
        self.levels = nn.ModuleList(Level(channels[i], widths[i], widths[i + 1], light) for i in range(4))
        width = widths[-1]
        last = subpixel_head(width) if light else head(width, 1)
        self.head = chain(width, (width, 1), (width, 3), light=light).append(last)
        self.side_heads = nn.ModuleList(head(width, 1) for width in widths[:-1] if light)

    def forward(self, image: Tensor) -> Tensor | Supervised:
        skips = self.backbone(image)[:0:-1]
        for i, block in enumerate(self.blocks):
            skips[i] = block(skips[i])
        maps = [self.daspp(skips[0])]
        for level, skip in zip(self.levels, skips, strict=True):
            maps.append(level(skip, maps[-1]))
        if not self.training:
            return resize(self.head(maps[-1]), image.shape[2:], not self.light)
        heads = [*self.side_heads, self.head] if self.light else [self.head] * len(maps)
        logits = [to_logits(x) for to_logits, x in zip(heads, maps, strict=True)]
        return supervised(image, logits[::-1], light=self.light, align_corners=not self.light)


def build(size: str, input_size: tuple[int, int], pretrained_backbone: bool) -> DPUFormer:
    return DPUFormer({"edge": EDGE, "paper": PAPER}[size], pretrained_backbone)

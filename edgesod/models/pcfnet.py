"""PCFNet, reconstructed from "Phase Congruency-Guided Cross-Scale Contextual Fusion Network for Salient Object
Detection in Optical Remote Sensing Images".

A backbone gives four maps. The finest is enhanced by phase congruency (PCE), the others are each fused with their
finer neighbour (DRF), and a decoder guided by its own coarser predictions (SGAED) returns to full size.
docs/networks.md lists what the paper leaves open, and how the edge size differs.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models.attention import bottleneck_mlp
from edgesod.models.backbones import Backbone, Swin, mobilenet
from edgesod.models.layers import Activation, conv, conv_bn, dynamic_conv, resize, spatial_max
from edgesod.models.outputs import Supervised, head, supervised
from edgesod.models.phase_congruency import PhaseConfig, PhaseEnhancement

FUSION_BLOCKS = 5


@dataclass(frozen=True)
class Config:
    backbone: Callable[[tuple[int, int], bool], Swin | Backbone]
    phase: PhaseConfig
    fusion_widths: tuple[int, int, int]
    fusion_activation: Activation
    #: Hidden and output width of decoder units 4 down to 0.
    unit_widths: tuple[tuple[int, int], ...]
    gate_reduction: int
    #: 1×1 heads, and side maps that are scored at a quarter of the size.
    light: bool
    align_corners: bool
    #: Divide the guided sum by the guide's area, so that it does not grow with the object or the image.
    guided_mean: bool
    #: Unit 0 predicts 2×2 pixels per position instead of running on an upsampled map.
    subpixel: bool
    #: Split each 3×3 convolution into a depthwise and a 1×1 one.
    separable: bool = False


PAPER = Config(
    backbone=Swin,
    phase=PhaseConfig(planes=32, stride=1, circular=False, floor=1e-3),
    fusion_widths=(256, 256, 256),
    fusion_activation=nn.LeakyReLU,
    unit_widths=((256, 256), (256, 256), (256, 256), (128, 128), (64, 32)),
    gate_reduction=16,
    light=False,
    align_corners=True,
    guided_mean=False,
    subpixel=False,
)
EDGE = Config(
    backbone=lambda input_size, pretrained: mobilenet(pretrained),
    phase=PhaseConfig(planes=8, stride=2, circular=True, floor=1e-2),
    fusion_widths=(32, 32, 32),
    fusion_activation=nn.ReLU,
    unit_widths=((64, 32), (32, 32), (32, 32), (32, 16), (16, 16)),
    gate_reduction=4,
    light=True,
    align_corners=False,
    guided_mean=True,
    subpixel=True,
)


class ChannelGate(nn.Module):
    """x · (1 + σ(MLP(summary) + MLP(spatial max of x))), where `summary` (N×C) is the caller's pooling of x."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        self.mlp = bottleneck_mlp(channels, reduction)

    def forward(self, x: Tensor, summary: Tensor) -> Tensor:
        gate = torch.sigmoid(self.mlp(summary) + self.mlp(spatial_max(x)))
        return x * (1 + gate)[:, :, None, None]


class ResidualAttention(nn.Module):
    """RAB: two convolutions, a channel gate, and a spatial gate whose 3×3 kernel is computed from each sample."""

    def __init__(self, width: int, config: Config) -> None:
        super().__init__()
        self.body = nn.Sequential(
            *(conv_bn(width, width, 3, after, config.separable) for after in (config.fusion_activation, None))
        )
        nn.init.constant_(self.body.get_parameter("1.1.weight"), 0.2)  # start near the identity
        self.channel = ChannelGate(width, config.gate_reduction)
        self.kernel = nn.Sequential(nn.Linear(width, width // 4), nn.ReLU(), nn.Linear(width // 4, 9))

    def forward(self, x: Tensor) -> Tensor:
        y = self.body(x)
        y = self.channel(y, y.mean((2, 3)))
        kernels = self.kernel(y.mean((2, 3))).view(-1, 1, 3, 3)
        return x + y * torch.sigmoid(dynamic_conv(y.mean(1, keepdim=True), kernels))


class DynamicFusion(nn.Module):
    """DRF: fuses a map with its finer neighbour."""

    def __init__(self, inputs: int, width: int, config: Config) -> None:
        super().__init__()
        self.merge = conv_bn(inputs, width, 1, config.fusion_activation)
        self.blocks = nn.Sequential(*(ResidualAttention(width, config) for _ in range(FUSION_BLOCKS)))
        self.gather = conv(width, width, 3, config.separable)
        self.project = nn.Conv2d(width, width, 1)

    def forward(self, finer: Tensor, x: Tensor) -> Tensor:
        merged = self.merge(torch.cat([F.avg_pool2d(finer, 2), x], 1))
        return self.project(merged + self.gather(self.blocks(merged)))


class GuidedAttention(nn.Module):
    """A channel gate, then a spatial one, both steered by a saliency map `guide` in 0..1."""

    def __init__(self, channels: int, config: Config) -> None:
        super().__init__()
        self.guided_mean = config.guided_mean
        self.channel = ChannelGate(channels, config.gate_reduction)
        self.spatial = nn.Conv2d(2, 1, 3, padding=1, bias=False)

    def forward(self, x: Tensor, guide: Tensor) -> Tensor:
        summary = (x * guide).sum((2, 3))
        if self.guided_mean:
            summary = summary / (guide.sum((2, 3)) + 1)
        x = self.channel(x, summary)
        peak = x.max(1, keepdim=True).values
        return x * (1 + torch.sigmoid(self.spatial(torch.cat([peak, guide], 1))))


class DecoderUnit(nn.Module):
    """One step of SGAED: attends to each of `maps`, merges them, and returns features and logits."""

    def __init__(self, inputs: list[int], widths: tuple[int, int], subpixels: int, config: Config) -> None:
        super().__init__()
        self.attention = nn.ModuleList(GuidedAttention(channels, config) for channels in inputs)
        self.body = nn.Sequential(
            *(conv_bn(*sides, 3, separable=config.separable) for sides in ((sum(inputs), widths[0]), widths))
        )
        self.head = head(widths[1], 1 if config.light else 3, subpixels)

    def forward(self, maps: list[Tensor], logits: Tensor) -> tuple[Tensor, Tensor]:
        guide = torch.sigmoid(logits)
        features = self.body(torch.cat([attend(x, guide) for attend, x in zip(self.attention, maps, strict=True)], 1))
        return features, self.head(features)


class PCFNet(nn.Module):
    """Normalised N×3×H×W in; N×1×H×W logits out, or in training mode S0 to S5 and the phase congruency."""

    def __init__(self, config: Config, input_size: tuple[int, int], pretrained: bool) -> None:
        super().__init__()
        self.config = config
        self.backbone = config.backbone(input_size, pretrained)
        channels = self.backbone.channels[-4:]
        self.pce = PhaseEnhancement(channels[0], config.phase)
        self.drf = nn.ModuleList(
            DynamicFusion(channels[i] + channels[i + 1], width, config) for i, width in enumerate(config.fusion_widths)
        )
        self.head = head(channels[3], 1 if config.light else 3)
        skips = [*reversed(config.fusion_widths), channels[0]]
        deep = [channels[3], *(width for _, width in config.unit_widths)]
        self.units = nn.ModuleList(
            DecoderUnit([skip, deep[i]], config.unit_widths[i], 1, config) for i, skip in enumerate(skips)
        )
        self.final = DecoderUnit([deep[4]], config.unit_widths[4], 4 if config.subpixel else 1, config)

    def forward(self, image: Tensor) -> Tensor | Supervised:
        t1, *deeper = self.backbone(image)[-4:]
        p1, congruency = self.pce(t1)
        fused = [drf(finer, t) for drf, finer, t in zip(self.drf, [p1, *deeper], deeper, strict=False)]

        def grow(x: Tensor, like: Tensor) -> Tensor:
            return resize(x, like.shape[2:], self.config.align_corners)

        features, logits = deeper[-1], [self.head(deeper[-1])]
        for unit, skip in zip(self.units, [*reversed(fused), p1], strict=True):
            features, side = unit([skip, grow(features, skip)], grow(logits[0], skip))
            logits.insert(0, side)
        if self.config.subpixel:
            finest = F.pixel_shuffle(self.final([features], logits[0])[1], 2)
        else:
            finest = self.final([grow(features, image)], grow(logits[0], image))[1]
        if not self.training:
            return grow(finest, image)
        maps = supervised(image, [finest, *logits], light=self.config.light, align_corners=self.config.align_corners)
        return maps._replace(congruency=congruency)


def build(size: str, input_size: tuple[int, int], pretrained_backbone: bool, **options: str) -> PCFNet:
    config = replace(EDGE, separable=options["kernels"] == "separable") if size == "edge" else PAPER
    return PCFNet(config, input_size, pretrained_backbone)

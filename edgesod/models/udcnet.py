"""UDCNet, from "United Domain Cognition Network for Salient Object Detection in Optical Remote Sensing Images".

Each of four backbone maps passes a frequency-spatial transformer (FSDT), from coarse to fine. A dense semantic module
(DSE) gives a first map, and joint decoders (DJO) refine it level by level, each with a branch that learns edges.
The paper size computes what the released network does. docs/networks.md lists the departures.
"""

from dataclasses import dataclass, replace
from functools import reduce

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models import backbones
from edgesod.models.atrous import DenseAtrous
from edgesod.models.attention import SpatialGate
from edgesod.models.dual_domain import AdaptiveFusion, DualDomainBlock
from edgesod.models.layers import chain, conv, for_fft, resize
from edgesod.models.outputs import Supervised, head, subpixel_head, supervised


@dataclass(frozen=True)
class Config:
    backbone: backbones.MakeBackbone
    #: Of levels 5 down to 2.
    widths: tuple[int, ...]
    semantic_width: int
    #: Light chains of convolutions, no module shared between levels, and values that suit INT8.
    light: bool
    #: FPSA as released, and not as the paper describes it.
    released: bool


PAPER = Config(backbones.resnet50, widths=(128,) * 4, semantic_width=128, light=False, released=True)
EDGE = Config(backbones.mobilenet, widths=(32, 32, 32, 16), semantic_width=32, light=True, released=False)


class DenseSemantics(nn.Module):
    """DSE: the coarsest logits, from dense atrous pooling."""

    def __init__(self, inputs: int, width: int, light: bool) -> None:
        super().__init__()
        self.atrous = DenseAtrous(inputs, width, (3, 6, 12, 18), reads_input=True, light=light)
        self.merge = chain(6 * width, (3 * width, 3), (2 * width, 3), (width, 3), light=light)
        self.bypass = chain(inputs, (2 * width, 1), (2 * width, 3), (width, 3), light=light)
        self.head = chain(width, (width // 2, 3), light=light, activation=nn.ReLU if light else nn.PReLU)
        self.head.extend([nn.Dropout2d(0.1), head(width // 2, 1)])
        for layer in self.modules():
            if isinstance(layer, nn.Conv2d) and not light:
                nn.init.normal_(layer.weight, std=0.01)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.merge(torch.cat(self.atrous(x), 1)) + self.bypass(x))


def enhance_gradient(x: Tensor) -> Tensor:
    """GEF: x less its mixed second difference, within 0..1. Beyond the last row and column, x is zero."""
    rows = torch.cat([(x[:, :, :-1] - x[:, :, 1:]).abs(), x[:, :, -1:]], 2)
    both = torch.cat([(rows[..., :-1] - rows[..., 1:]).abs(), rows[..., -1:]], 3)
    return (x - both).clamp(0, 1)


class EdgeBranch(nn.Module):
    """Features that are trained to show edges. Only training needs `head`, which turns them into a map."""

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()
        self.first, self.second = (chain(width, (2 * width, 1), (width, 3), (width, 1), light=light) for _ in range(2))
        self.refine = chain(width, (2 * width, 1), (width, 3), (width, 3), light=light)
        self.gate = SpatialGate(width, width // 4, light)
        self.merge = chain(2 * width, (width, 1), light=light)
        self.head = chain(width, (width // 2, 3), (width // 4, 3), light=light).append(conv(width // 4, 1, 3))

    def forward(self, x: Tensor) -> Tensor:
        return self.merge(torch.cat([self.gate(self.first(x)), self.refine(self.second(x))], 1))


class JointDecoder(nn.Module):
    """DJO: corrects the logits of coarser levels, the priors, from features. Also returns its edge features."""

    def __init__(self, width: int, priors: int, light: bool, subpixel: bool = False) -> None:
        super().__init__()
        self.light = light
        hidden = 2 * width if priors == 1 else width
        self.afs = AdaptiveFusion(width, 1 + priors, light, planes=True)
        self.edge = EdgeBranch(width, light)
        self.local = chain(width, (hidden, 1), (hidden, 3), (width, 3), light=light)
        self.norm = nn.BatchNorm2d(width)
        last = width if light else width // 2
        self.head = chain(3 * width, (width, 3), (last, 3), light=light)
        self.head.append(subpixel_head(last) if subpixel else conv(last, 1, 1 if light else 3))
        nn.init.zeros_([*self.head.parameters()][-1])  # the priors already hold the odds

    def forward(self, x: Tensor, *coarser: Tensor) -> tuple[Tensor, Tensor]:
        priors = [resize(logits, x.shape[2:], not self.light) for logits in coarser]
        y = self.afs(x, *(map(torch.sigmoid, priors) if self.light else priors))
        edge = self.edge(y)
        both = self.local(y) + F.relu(self.norm(y.abs()))  # |IFFT(FFT(y))| is |y|
        norm = "ortho" if self.light else "backward"  # unscaled, rounding noise alone would swing the sigmoid
        spectra = [torch.fft.fft2(for_fft(prior), norm=norm).abs() for prior in priors]
        missed = sum(2 - prior.sigmoid() - spectrum.sigmoid() for prior, spectrum in zip(priors, spectra, strict=True))
        parts = [edge, x * missed, both] if len(priors) == 1 else [x * missed, both, edge]
        change, base = self.head(torch.cat(parts, 1)), reduce(torch.add, priors)
        return change + resize(base / len(priors) if self.light else base, change.shape[2:]), edge


class UDCNet(nn.Module):
    """Normalised N×3×H×W in; N×1×H×W logits out, or in training mode S2 to S6 and the edge maps E2 to E5."""

    def __init__(self, config: Config, pretrained: bool) -> None:
        super().__init__()
        self.light = light = config.light
        self.backbone = config.backbone(pretrained)
        channels, widths = self.backbone.channels[:0:-1], config.widths
        self.fsdt = nn.ModuleList(
            DualDomainBlock(channels[i] + width * (i > 0), width, light, config.released)
            for i, width in enumerate(widths)
        )
        # The paper size has one upsampler for all levels, and one decoder for the two coarsest.
        self.up = nn.ModuleList(
            chain(widths[i] // 4, (widths[i + 1], 1), (widths[i + 1], 3), light=light) for i in range(3 if light else 1)
        )
        self.dse = DenseSemantics(channels[0] + widths[0], config.semantic_width, light)
        self.djo = nn.ModuleList(
            JointDecoder(widths[i], max(i, 1), light, subpixel=light and i == 3) for i in range(0 if light else 1, 4)
        )

    def forward(self, image: Tensor) -> Tensor | Supervised:
        top, *finer = self.backbone(image)[:0:-1]
        maps = [self.fsdt[0](top)]
        for i, x in enumerate(finer):
            above = self.up[i if self.light else 0](F.pixel_shuffle(maps[-1], 2))
            maps.append(self.fsdt[i + 1](torch.cat([x, above], 1)))
        decoders = [self.djo[0], *self.djo[-3:]]
        s6 = self.dse(torch.cat([top, maps[0]], 1))
        s5, e5 = decoders[0](maps[0], s6)
        s4, e4 = decoders[1](maps[1], s5)
        s3, e3 = decoders[2](maps[2], s5, s4)
        s2, e2 = decoders[3](maps[3], s5, s3, s4)
        if not self.training:
            return resize(s2, image.shape[2:], not self.light)
        heads = [decoder.get_submodule("edge.head") for decoder in reversed(decoders)]
        edges = [enhance_gradient(to_map(x)) for to_map, x in zip(heads, (e2, e3, e4, e5), strict=True)]
        return supervised(image, [s2, s3, s4, s5, s6], edges, light=self.light, align_corners=not self.light)


def build(size: str, input_size: tuple[int, int], pretrained_backbone: bool, **options: str) -> UDCNet:
    if size == "edge":
        return UDCNet(EDGE, pretrained_backbone)
    backbone, widths = getattr(backbones, options["backbone"]), (int(options["width"]),) * 4
    config = replace(PAPER, backbone=backbone, widths=widths, released=options["fpsa"] == "released")
    return UDCNet(config, pretrained_backbone)

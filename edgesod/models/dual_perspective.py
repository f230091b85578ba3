"""DPU-Former's encoder: global and local views of a map, merged in Fourier space. Its linear layers are 1×1 here."""

import math

import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models.attention import attend
from edgesod.models.backbones import Backbone
from edgesod.models.layers import conv, depthwise, for_fft


class LocalView(nn.Module):
    """Depthwise convolutions of sides 3, 5 and 7, each reading the input plus the one before. All of it is affine."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.last = conv(width, width, 1), conv(width, width, 1)
        self.scales = nn.ModuleList(depthwise(width, side) for side in (3, 5, 7))

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        total = view = self.scales[0](x)
        for scale in self.scales[1:]:
            view = scale(x + view)
            total = total + view
        return self.last(total)


class FourierMerge(nn.Module):
    """FMS: IFFT((1 + w(Re â) + w(Re b̂)) · (â + b̂)), with orthonormal real FFTs and one gate network w.

    The gate's first weights commute with the transform, so they are applied in space, and only their few outputs are
    transformed. In training, the light form normalises both inputs as one batch, as its running statistics will.
    """

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()
        self.light = light
        hidden = 4 if light else width // 32
        self.squeeze = nn.Conv2d(width, hidden, 1)
        self.norm = nn.BatchNorm2d(hidden)
        self.excite = conv(hidden, width, 1)

    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        assert self.squeeze.bias is not None
        narrow = torch.cat([F.conv2d(x, self.squeeze.weight) for x in (a, b)])
        real = torch.fft.rfft2(for_fft(narrow), norm="ortho").real + self.squeeze.bias[:, None, None]
        apart = self.training and not self.light
        normalised = torch.cat([self.norm(half) for half in real.chunk(2)]) if apart else self.norm(real)
        first, second = for_fft(torch.sigmoid(self.excite(F.relu(normalised)))).chunk(2)
        spectrum = torch.fft.rfft2(for_fft(a + b), norm="ortho")
        return torch.fft.irfft2(spectrum * (1 + first + second), a.shape[2:], norm="ortho")


class MixedAttention(nn.Module):
    """GLMA: attention to keys at 1 / `reduction` of the map's size, merged with a local view."""

    def __init__(self, width: int, reduction: int, light: bool) -> None:
        super().__init__()
        self.head_width = 32 if light else 64
        self.query, self.key_value, self.project = (conv(width, n * width, 1) for n in (1, 2, 1))
        self.reduce = nn.Sequential()
        if reduction > 1:
            pool = nn.AvgPool2d(reduction) if light else nn.Conv2d(width, width, reduction, reduction)
            self.reduce.extend([pool, LayerNorm2d(width, eps=1e-5)])
        self.local = LocalView(width)
        self.fms = FourierMerge(width, light)

    def forward(self, x: Tensor) -> Tensor:
        key, value = self.key_value(self.reduce(x)).chunk(2, 1)
        wide = attend(self.query(x), key, value, x.shape[1] // self.head_width, self.head_width**-0.5)
        return self.project(self.fms(wide, self.local(x)))


class GatedFeedForward(nn.Module):
    """GLFFN: four groups of channels pass one shared filter in cascade, and gate a plainly filtered copy."""

    def __init__(self, width: int, hidden: int) -> None:
        super().__init__()
        self.expand, self.project = conv(width, hidden, 1), conv(hidden, width, 1)
        self.cascade, self.filter = depthwise(hidden // 4, 3), depthwise(hidden, 3)

    def forward(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        filtered = self.filter(x)
        groups: list[Tensor] = []
        for group in x.chunk(4, 1):
            groups.append(self.cascade(group + groups[-1] if groups else group))
        return self.project(F.gelu(torch.cat(groups, 1) + filtered) * filtered)


def _initialise(module: nn.Module) -> None:
    """As PVTv2: a truncated normal for linear layers, and by fan-out for spatial convolutions."""
    for layer in module.modules():
        if isinstance(layer, nn.Conv2d) and layer.bias is not None:
            taps = math.prod(layer.kernel_size)
            deviation = 0.02 if taps == 1 else math.sqrt(2 * layer.groups / (taps * layer.out_channels))
            nn.init.trunc_normal_(layer.weight, std=deviation)
            nn.init.zeros_(layer.bias)


class Block(nn.Module):
    def __init__(self, width: int, reduction: int, expansion: int, light: bool) -> None:
        super().__init__()
        self.norm1, self.norm2 = (LayerNorm2d(width, eps=1e-6) for _ in range(2))
        self.glma = MixedAttention(width, reduction, light)
        self.glffn = GatedFeedForward(width, expansion * width)
        _initialise(self)

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.glma(self.norm1(x))
        return x + self.glffn(self.norm2(x))


class Stage(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, depth: int, reduction: int, expansion: int) -> None:
        super().__init__()
        patches = nn.Conv2d(inputs, width, 2 * stride - 1, stride, stride - 1)
        _initialise(patches)
        self.embed = nn.Sequential(patches, LayerNorm2d(width, eps=1e-5))
        self.blocks = nn.Sequential(*(Block(width, reduction, expansion, light=False) for _ in range(depth)))
        self.norm = LayerNorm2d(width, eps=1e-6)

    def forward(self, x: Tensor) -> Tensor:
        return self.norm(self.blocks(self.embed(x)))


def encoder(pretrained: bool) -> Backbone:
    """The paper's encoder, at strides 4 to 32. No hub has ImageNet weights for it, so it always starts at random."""
    stages = [Stage(3, 64, 4, 3, 8, 8), Stage(64, 128, 2, 4, 4, 8), Stage(128, 320, 2, 10, 2, 4)]
    return Backbone(nn.Identity(), [*stages, Stage(320, 512, 2, 3, 1, 4)], (3, 64, 128, 320, 512))

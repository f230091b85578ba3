"""UDCNet's frequency-spatial domain transformer (FSDT): two attentions, their fusion, and a feed-forward network."""

import math
from functools import reduce

import torch
from timm.layers.norm import LayerNorm2d
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models.attention import ChannelAttention, JointAttention, mix_channels, split_heads
from edgesod.models.layers import chain, conv, depthwise, for_fft


class MultiScale(nn.Module):
    """A 1×1 convolution, then the sum of depthwise ones of sides 3, 5 and 7, which is one 7×7 with summed kernels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.point = conv(width, width, 1)
        self.scales = nn.ParameterList(depthwise(width, side).weight for side in (3, 5, 7))

    def forward(self, x: Tensor) -> Tensor:
        kernel = reduce(lambda inner, outer: F.pad(inner, [1] * 4) + outer, self.scales)
        return F.conv2d(self.point(x), kernel, padding=3, groups=x.shape[1])


class SpatialPerception(nn.Module):
    """SPSA: channel attention on locally filtered maps."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.qkv = nn.ModuleList(MultiScale(width) for _ in range(3))
        self.attention = ChannelAttention(heads)
        self.project = conv(width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (layer(x) for layer in self.qkv)
        return self.project(mix_channels(self.attention(query, key), value))


def _flat_inverse(x: Tensor) -> Tensor:
    """The 1-D inverse FFT of each plane's flattened 2-D spectrum, N×C×W×H, without any transform of length HW.

    The transform along the columns cancels. What is left shifts row y by y/H of a pixel, and transposes.
    """
    height, width = x.shape[2:]
    rows, columns = (torch.arange(side, dtype=x.dtype, device=x.device) for side in (height, width))
    angles = rows[:, None] * columns * (2 * math.pi / (height * width))
    return torch.fft.ifft(torch.fft.fft(x) * torch.complex(angles.cos(), angles.sin())).transpose(2, 3)


class FrequencyPerception(nn.Module):
    """FPSA: channel attention on spectra, with a complex softmax, in an exact form that needs few transforms.

    The spectra of Q and K are multiplied without a conjugate, and Σ_f Q̂(f)·K̂(f) = HW·Σ_p Q(p)·K(−p). So the scores
    are real, and the attention is A = softmax(scores) + i/d. The paper then undoes the FFT of V, which leaves |A·V|.
    The `released` network instead inverts over a head's d channels and its flattened positions.
    """

    def __init__(self, width: int, heads: int, released: bool) -> None:
        super().__init__()
        self.released = released
        self.qkv = nn.ModuleList(conv(width, width, 1) for _ in range(3))
        self.attention = ChannelAttention(heads)
        self.project = conv(width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        query, key, value = (layer(x) for layer in self.qkv)
        real = for_fft(self.attention(query, key.flip(2, 3).roll((1, 1), (2, 3))))
        heads, channels = real.shape[1:3]
        if self.released:
            mixing = torch.fft.ifft(torch.complex(real, torch.full_like(real, 1 / channels)), dim=2)
            modulus = (mixing @ split_heads(_flat_inverse(for_fft(value)), heads)).abs()
        else:
            value = split_heads(value, heads)
            squares = for_fft(real @ value).square() + for_fft(value.mean(2, keepdim=True)).square()
            modulus = (squares + 1e-12).sqrt()
        return self.project(modulus.reshape(x.shape))


class AdaptiveFusion(nn.Module):
    """AFS: merges `count` maps from their product, their sum and themselves. Maps after the first may be `planes`."""

    def __init__(self, width: int, count: int, light: bool, planes: bool = False) -> None:
        super().__init__()
        self.light = light
        inputs = 3 * width + (count - 1) * (1 if planes and light else width)
        self.merge = chain(inputs, (min(count, 3) * width, 1), (2 * width, 3), (width, 3), light=light)
        self.attention = JointAttention(width, width // 4, light)

    def forward(self, x: Tensor, *others: Tensor) -> Tensor:
        product, total = x * reduce(torch.mul, others), x + reduce(torch.add, others)
        copies = others if self.light else [other.expand_as(x) for other in others]
        return self.attention(self.merge(torch.cat([product, total, x, *copies], 1)))


class LocalEnhancement(nn.Module):
    """LE: five ever more dilated branches, each reading the input plus the branch before it."""

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()

        def twice_normalised() -> nn.Module:
            return nn.Sequential(nn.BatchNorm2d(width), nn.ReLU())

        steps, last = ((width, 1), (width, 3), (width, 1)), nn.ReLU if light else twice_normalised
        self.branches = nn.ModuleList(
            chain(width, *steps, light=light, activation=last, dilation=dilation) for dilation in (3, 5, 7, 9, 12)
        )
        self.merge = chain(5 * width, (3 * width, 1), (2 * width, 3), (width, 3), light=light)

    def forward(self, x: Tensor) -> Tensor:
        maps: list[Tensor] = []
        for branch in self.branches:
            maps.append(branch(x + maps[-1] if maps else x))
        return x + self.merge(torch.cat(maps, 1))


class CrossDomainFeedForward(nn.Module):
    """CDFFN: a branch on the amplitude spectrum, which stays indexed by frequency, beside a local one.

    Its FFT round trip is the identity, and is left out. The light form takes log(1 + amplitude) of an orthonormal
    FFT, since the peak at frequency zero would use up INT8's range, and normalises its two steps separately.
    """

    def __init__(self, width: int, light: bool) -> None:
        super().__init__()
        self.light = light
        self.expand = conv(width, width, 1, bias=False)
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for _ in range(1 + light))
        self.filter = depthwise(width, 3, bias=False)
        self.local = LocalEnhancement(width, light)
        self.project = conv(2 * width, width, 1, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        x = self.expand(x)
        amplitude = torch.fft.fft2(for_fft(x), norm="ortho" if self.light else "backward").abs()
        amplitude = F.relu(self.norms[0]((1 + amplitude).log() if self.light else amplitude))
        spectral = F.relu(self.norms[-1](F.gelu(amplitude) * amplitude))
        x = self.filter(x)
        return self.project(torch.cat([spectral, self.local(F.gelu(x) * x)], 1))


class DualDomainBlock(nn.Module):
    """FSDT."""

    def __init__(self, inputs: int, width: int, light: bool, released: bool) -> None:
        super().__init__()
        heads = width // 16 if light else 8
        self.narrow = chain(inputs, (width, 1), light=light)
        self.norm1, self.norm2 = (LayerNorm2d(width, eps=1e-5) for _ in range(2))
        self.fpsa = FrequencyPerception(width, heads, released)
        self.spsa = SpatialPerception(width, heads)
        self.afs = AdaptiveFusion(width, 2, light)
        self.cdffn = CrossDomainFeedForward(width, light)
        self.bypass = chain(inputs, (2 * width, 1), (2 * width, 3), (width, 3), light=light)
        self.merge = chain(2 * width, (width, 1), light=light)

    def forward(self, x: Tensor) -> Tensor:
        narrow = self.narrow(x)
        normalised = self.norm1(narrow)
        y = narrow + self.afs(self.fpsa(normalised), self.spsa(normalised))
        y = y + self.cdffn(self.norm2(y))
        return narrow + self.merge(torch.cat([self.bypass(x), y], 1))

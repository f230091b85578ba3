"""Networks such as a user would bring, each with another use of the spectrum. They are only ever timed.

python benchmarks/latency.py --data EORSSD --model others:FourierConvolution --input-size 256
"""

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import timm
import torch
from torch import Tensor, fft, nn
from torch.nn import functional as F

from edgesod.models.layers import conv_bn, resize

WIDTH = 32


class _Pyramid(nn.Module):
    """A block at each level of a backbone, from the coarsest to a quarter of the image."""

    def __init__(self, backbone: str, block: Callable[[], nn.Module]) -> None:
        super().__init__()
        features: Any = timm.create_model(backbone, features_only=True, out_indices=(-4, -3, -2, -1))
        self.backbone = features
        self.lateral = nn.ModuleList(conv_bn(count, WIDTH, 1) for count in features.feature_info.channels())
        self.blocks, self.head = nn.ModuleList(block() for _ in self.lateral), nn.Conv2d(WIDTH, 1, 3, padding=1)

    def forward(self, image: Tensor) -> Tensor:
        maps = [layer(x) for layer, x in zip(self.lateral, self.backbone(image), strict=True)]
        x = self.blocks[-1](maps[-1])
        for block, finer in zip(self.blocks[-2::-1], maps[-2::-1], strict=True):
            x = block(finer + resize(x, finer.shape[2:]))
        return resize(self.head(x), image.shape[2:])


class _Parts(nn.Module):
    """A layer on the real and imaginary parts, beside one on the pixels."""

    def __init__(self, width: int = WIDTH) -> None:
        super().__init__()
        self.spectral, self.local = conv_bn(2 * width, 2 * width, 1), conv_bn(width, width, 3)

    def forward(self, x: Tensor) -> Tensor:
        z = fft.rfft2(x, norm="ortho")
        z = torch.complex(*self.spectral(torch.cat([z.real, z.imag], 1)).chunk(2, 1))
        return torch.relu(x + self.local(x) + fft.irfft2(z, s=x.shape[2:], norm="ortho"))


class _Amplitude(nn.Module):
    """The amplitude is gated by its own logarithm, and the phase stays."""

    def __init__(self) -> None:
        super().__init__()
        self.gate, self.fuse = nn.Conv2d(WIDTH, WIDTH, 1), conv_bn(2 * WIDTH, WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        z = fft.rfft2(x, norm="ortho")
        z = z * self.gate(z.abs().log1p()).tanh()
        return F.mish(self.fuse(torch.cat([x, fft.irfft2(z, s=x.shape[2:], norm="ortho")], 1)))


class _Detail(nn.Module):
    """What a low-pass filter leaves out, with context from pooling and attention among channels."""

    def __init__(self) -> None:
        super().__init__()
        self.context, self.fuse = nn.Conv2d(WIDTH, WIDTH, 1), conv_bn(3 * WIDTH, WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        high = fft.fftfreq(height)[:, None] ** 2 + fft.rfftfreq(width) ** 2 > 1 / 64
        detail = fft.irfft2(fft.rfft2(x) * high.float(), s=(height, width))
        context = F.interpolate(self.context(F.adaptive_avg_pool2d(x, 6)), (height, width), mode="bicubic")
        weights = (torch.einsum("bchw,bdhw->bcd", x, detail) / (height * width)).softmax(-1)
        return torch.relu(x + self.fuse(torch.cat([detail, context, torch.einsum("bcd,bdhw->bchw", weights, x)], 1)))


class _Patches(nn.Module):
    """Queries and keys are correlated within patches of 8×8."""

    def __init__(self) -> None:
        super().__init__()
        self.expand, self.project = nn.Conv2d(WIDTH, 3 * WIDTH, 1), nn.Conv2d(WIDTH, WIDTH, 1)
        self.mix, self.norm = nn.Conv2d(3 * WIDTH, 3 * WIDTH, 3, padding=1, groups=3 * WIDTH), nn.GroupNorm(4, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        *pair, values = self.mix(self.expand(x)).chunk(3, 1)
        queries, keys = (fft.rfft2(one.unflatten(3, (-1, 8)).unflatten(2, (-1, 8)).transpose(3, 4)) for one in pair)
        scores = fft.irfft2(queries * keys, s=(8, 8)).transpose(3, 4).reshape(x.shape)
        return x + F.gelu(self.project(values * self.norm(scores)))


class _Sparse(nn.Module):
    """Each channel attends to the eight whose spectra are most like its own. Choosing those has no machine code."""

    def __init__(self) -> None:
        super().__init__()
        self.expand, self.fuse = conv_bn(WIDTH, 2 * WIDTH, 3), conv_bn(WIDTH, WIDTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        keys, values = self.expand(x).chunk(2, 1)
        spectra = F.normalize(fft.rfft2(keys).abs().flatten(2), dim=-1)
        best, places = (scores := spectra @ spectra.mT).topk(8)
        weights = torch.zeros_like(scores).scatter(-1, places, best - best[..., -1:])
        return torch.relu(x + self.fuse((weights @ values.flatten(2)).view_as(x)))


class FourierConvolution(_Pyramid):
    def __init__(self) -> None:
        super().__init__("resnet18", _Parts)


class AmplitudeGate(_Pyramid):
    def __init__(self) -> None:
        super().__init__("efficientnet_b0", _Amplitude)


class HighPass(_Pyramid):
    def __init__(self) -> None:
        super().__init__("pvt_v2_b0", _Detail)


class PatchCorrelation(_Pyramid):
    """The image's sides must be multiples of 256."""

    def __init__(self) -> None:
        super().__init__("mobilenetv2_100", _Patches)


class SparseSpectra(_Pyramid):
    def __init__(self) -> None:
        super().__init__("convnext_atto", _Sparse)


class FourierUNet(nn.Module):
    """It enlarges by transposed convolutions."""

    def __init__(self) -> None:
        super().__init__()
        widths = list(pairwise((3, 16, 32, 64, 128)))
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(fine, coarse, 3, 2, 1), nn.ReLU(), _Parts(coarse)) for fine, coarse in widths
        )
        self.up = nn.ModuleList(nn.ConvTranspose2d(coarse, fine, 4, 2, 1) for fine, coarse in widths[:0:-1])
        self.fuse = nn.ModuleList(conv_bn(2 * fine, fine, 3) for fine, _ in widths[:0:-1])
        self.head = nn.ConvTranspose2d(16, 1, 2, 2)

    def forward(self, x: Tensor) -> Tensor:
        skips = [x := stage(x) for stage in self.down]
        for up, fuse, skip in zip(self.up, self.fuse, skips[-2::-1], strict=True):
            x = fuse(torch.cat([up(x).relu(), skip], 1))
        logits: Tensor = self.head(x)
        return logits

"""PCFNet's phase congruency enhancement (PCE).

Each plane z is filtered by six one-sided band-pass filters, r_θ = IFFT(FFT(z) · H_θ). Where the phases of the
responses agree there is an edge, however faint:

    PC = Σ_θ max(|r_θ| · (cos δ_θ − |sin δ_θ| − T), 0) / (Σ_θ |r_θ| + floor)

δ_θ is the phase of r_θ less the mean phase, and T is half the local mean amplitude. The floor keeps rounding
noise in a flat image from counting as structure.
"""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models.layers import for_fft, resize

ORIENTATIONS = 6
WAVELENGTHS = (8, 12)


@dataclass(frozen=True)
class PhaseConfig:
    planes: int
    #: Pooling ahead of the filters, which shrink with it and so pass the same band.
    stride: int
    #: Take the mean phase from Σ r_θ. The paper averages wrapped angles, which jumps at ±π.
    circular: bool
    floor: float


@lru_cache(maxsize=16)
def filter_bank(height: int, width: int, stride: int) -> NDArray[np.float32]:
    """H_θ on the FFT grid, 6×H×W: a difference of Gaussians times two log-Gabor scales times an angular window."""
    fy, fx = np.meshgrid(np.fft.fftfreq(height), np.fft.fftfreq(width), indexing="ij")
    radius = np.maximum(np.hypot(fy, fx) / stride, 1e-12)
    gaussians = np.exp(-2 * (np.pi * radius) ** 2) - np.exp(-8 * (np.pi * radius) ** 2)
    radial = np.mean([np.exp(-(np.log(radius * w) ** 2) / (2 * np.log(0.55) ** 2)) for w in WAVELENGTHS], axis=0)
    step = np.pi / ORIENTATIONS
    offset = np.angle(np.exp(1j * (np.arctan2(fy, fx) - step * np.arange(ORIENTATIONS)[:, None, None])))
    bank = gaussians * radial * np.exp(-(offset**2) / (2 * (step / 1.2) ** 2))
    # The far tails would yield subnormal products, which CPUs compute slowly.
    return np.where(bank < 1e-12, 0, bank).astype(np.float32)


def phase_congruency(z: Tensor, config: PhaseConfig) -> Tensor:
    """PC in 0..1 for each plane of `z`."""
    bank = torch.from_numpy(filter_bank(z.shape[2], z.shape[3], config.stride)).to(z.device)
    response = torch.fft.ifft2(torch.fft.fft2(for_fft(z).unsqueeze(2)) * bank)
    amplitude = response.abs()
    total = amplitude.sum(2)
    threshold = F.avg_pool2d(total, 3, stride=1, padding=1).unsqueeze(2) * (0.5 / ORIENTATIONS)
    if config.circular:
        real, imag = response.real, response.imag
        mean_real, mean_imag = real.sum(2, keepdim=True), imag.sum(2, keepdim=True)
        length = torch.sqrt(mean_real.square() + mean_imag.square() + config.floor**2)
        cos, sin = mean_real / length, mean_imag / length
        energy = real * cos + imag * sin - (imag * cos - real * sin).abs()
    else:
        phase = response.angle()
        deviation = phase - ((amplitude * phase).sum(2) / (total + config.floor)).unsqueeze(2)
        energy = amplitude * (deviation.cos() - deviation.sin().abs())
    return F.relu(energy - amplitude * threshold).sum(2) / (total + config.floor)


class PhaseEnhancement(nn.Module):
    """Strengthens features where they have structure. Also returns that structure, N×1×h×w, for the loss."""

    def __init__(self, channels: int, config: PhaseConfig) -> None:
        super().__init__()
        self.config = config
        self.reduce = nn.Conv2d(channels, config.planes, 1)
        self.stripes = nn.Conv2d(config.planes, config.planes, 7, padding=3, groups=config.planes)
        self.norm = nn.LayerNorm(config.planes)
        self.restore = nn.Linear(config.planes, channels)
        self.attend = nn.Conv2d(2, 1, 1)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        pooled = F.avg_pool2d(x, self.config.stride) if self.config.stride > 1 else x
        congruency = phase_congruency(self.reduce(pooled), self.config)
        clean = (congruency * torch.sigmoid(self.stripes(congruency))).permute(0, 2, 3, 1)
        weights = torch.sigmoid(self.restore(self.norm(clean).clamp(-3, 3)))
        mean = weights.mean(3, keepdim=True)
        variance = (weights - mean).square().mean(3, keepdim=True)
        moments = torch.cat([mean, variance], 3).permute(0, 3, 1, 2)
        gate = 1 + torch.sigmoid(self.attend(moments))
        return x * resize(gate, x.shape[2:]), moments[:, :1]

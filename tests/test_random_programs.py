"""What researchers write with torch.fft and complex tensors, one step at a time and in random programs."""

import pytest
import torch
from helpers import assert_close, compiled, eager, lowered, native, noise
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional as F

from edgesod.runtime.executable import this_cpu

fft = torch.fft


def lowest_modes(z, net):
    out = torch.zeros(z.shape, dtype=torch.cfloat, device=z.device)
    out[:, :, :2, :2] = torch.einsum("bixy,ioxy->boxy", z[:, :, :2, :2], net.mixing)
    return out


def changed_in_place(z, net):
    z = z.clone()
    z[..., 0] = 0
    z[:, :, 1] *= 2j
    z.real[:, 0] += 1
    return z


def grouped_by_batch(z, net):
    x, (batch, channels) = z.real, z.shape[:2]
    kernels = net.kernel(x.mean((2, 3))).reshape(batch * channels, channels, 3, 3)
    y = F.conv2d(x.reshape(1, -1, *x.shape[2:]), kernels, padding=1, groups=batch)
    return torch.complex(y.view_as(x), z.imag)


def looped_over_batch(z, net):
    kernels = F.adaptive_avg_pool2d(z.imag, 1)[:, :, None] * net.taps
    planes = [F.conv2d(z.real[i : i + 1], kernels[i], padding=2, dilation=2, groups=z.shape[1]) for i in range(len(z))]
    return torch.cat(planes) + z


def swapped_halves(z, net):
    first, second = z.chunk(2, 1)
    return torch.stack([second * 1j, first.real], 1).flatten(1, 2)


#: Each takes a complex N×4×H×W map, with sides of at least three, and gives one.
STEPS = {
    "fft": lambda z, net: fft.fft(z, dim=2, norm="ortho"),
    "ifft longer": lambda z, net: fft.ifft(z, n=z.shape[3] + 2, norm="ortho"),
    "fft2 of a real map": lambda z, net: fft.fft2(z.real, norm="forward"),
    "ifft2 with s": lambda z, net: fft.ifft2(z, s=(5, 3), dim=(3, 2)),
    "fftn": lambda z, net: fft.fftn(z, dim=(1, 2, 3), norm="ortho"),
    "ifftn over all": lambda z, net: fft.ifftn(z, norm="ortho"),
    "rfft": lambda z, net: fft.rfft(z.imag, n=7, dim=2, norm="ortho"),
    "rfft2": lambda z, net: fft.rfft2(z.real, s=(z.shape[2], 6), norm="ortho"),
    "rfftn": lambda z, net: fft.rfftn(z.real, s=(4, 5, 5), dim=(1, 2, 3), norm="ortho"),
    "irfft": lambda z, net: fft.irfft(z, norm="ortho") * (1 + 1j),
    "irfft2": lambda z, net: fft.irfft2(z, s=(3, 7), norm="ortho").to(torch.complex64),
    "irfftn": lambda z, net: 1j * fft.irfftn(z, dim=(1, 3, 2), norm="ortho"),
    "hfft": lambda z, net: fft.ihfft(fft.hfft(z, n=9, norm="ortho").relu(), norm="ortho"),
    "hfft2": lambda z, net: fft.ihfft2(fft.hfft2(z, norm="ortho").relu(), norm="ortho"),
    "shifts": lambda z, net: fft.ifftshift(fft.fftshift(z, dim=(-2, -1)) * z),
    "frequencies": lambda z, net: z * torch.exp(-2j * torch.pi * fft.fftfreq(z.shape[3])) * fft.rfftfreq(1).cos(),
    "arithmetic": lambda z, net: (1 - z) * z.conj() / (2 + 1j) - z.real + torch.add(z, z.flip(2), alpha=0.5) - 0.5j,
    "division": lambda z, net: z / (3 + z.abs() + z) + 1 / (z.real.abs() + 1j),
    "powers": lambda z, net: (z / (1 + z.abs())) ** 2 + (0.1 * z).exp() + (-z).square() / 10,
    "polar": lambda z, net: torch.polar(z.abs().log1p(), 0.5 * (z + z.abs() + 0.1).angle()),
    "phase": lambda z, net: z.abs() * torch.exp(1j * torch.angle(z)),
    "normalize": lambda z, net: F.normalize(z + 1, dim=-1),
    "matmul": lambda z, net: z @ (z.mH @ z) / z[0].numel(),
    "einsum": lambda z, net: torch.einsum("bchw,cd->bdhw", z, net.mixing[:, :, 0, 0]),
    "real pairs": lambda z, net: (
        z * torch.view_as_complex(net.pairs) + torch.view_as_complex(torch.view_as_real(z).relu())
    ),
    "buffer": lambda z, net: z * net.turn + torch.tensor(0.5 - 1j),
    "reshapes": lambda z, net: (
        z.transpose(2, 3).reshape(*z.shape[:2], -1).unflatten(2, z.shape[2:]).permute(0, 1, 3, 2)
    ),
    "slices": lambda z, net: torch.cat([z[..., ::2], z[..., -2:], F.pad(z, (1, 0))[..., :1]], -1).roll(1, 2),
    "sums": lambda z, net: z - z.mean((2, 3), keepdim=True) + z.sum(1).unsqueeze(1).expand_as(z) / 4,
    "mask": lambda z, net: (
        torch.where(torch.arange(z.shape[3]) % 2 == 0, z, torch.zeros_like(z))
        + z.masked_fill(torch.eye(*z.shape[2:]) > 0, 0)
    ),
    **{
        step.__name__: step
        for step in (lowest_modes, changed_in_place, grouped_by_batch, looped_over_batch, swapped_halves)
    },
}


class Program(nn.Module):
    """Runs several lists of steps on one input, since most of an export's time is fixed."""

    def __init__(self, programs):
        super().__init__()
        self.programs, self.kernel = programs, nn.Linear(4, 4 * 4 * 9)
        self.mixing = nn.Parameter(torch.randn(4, 4, 2, 2, dtype=torch.cfloat) / 2)
        self.pairs, self.taps = nn.Parameter(torch.randn(4, 1, 1, 2)), nn.Parameter(torch.randn(3, 3))
        self.register_buffer("turn", torch.randn(4, 1, 1, dtype=torch.cfloat), persistent=False)

    def forward(self, x):
        results = []
        for steps in self.programs:
            z = torch.complex(x, x.roll(1, 1).flip(3))
            for step in steps:
                z = STEPS[step](z, self)
            results.append(torch.view_as_real(z.resolve_conj()).flatten())
        return torch.cat([result / result.abs().max().clamp(min=1) for result in results])


def check(programs, *sides):
    torch.manual_seed(0)
    net, x = Program(programs), noise(*sides)
    model, expected = compiled(net, x), eager(net, x)
    for target in ("cpu", "jetson"):
        assert_close(lowered(model, target).backend()(x), expected, 1e-4)
    if this_cpu():
        assert_close(native(lowered(model, "cpu", plain=True).judged)(x), expected, 1e-4)


@pytest.mark.parametrize("first", range(0, len(STEPS), 7))
def test_each_step_matches_pytorch(first):
    check([[step] for step in list(STEPS)[first : first + 7]], 2, 4, 5, 6)


SIDES = st.sampled_from([3, 4, 5, 7, 9, 12, 13, 31, 33])


@settings(max_examples=8, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.lists(st.sampled_from(list(STEPS)), min_size=3, max_size=5), st.integers(1, 3), SIDES, SIDES)
def test_a_random_program_matches_pytorch(steps, batch, height, width):
    check([steps], batch, 4, height, width)

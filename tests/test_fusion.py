import numpy as np
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, lowered, noise, op_types
from torch.fft import fft, fft2, ifft, ifft2, irfft2, rfft2

from edgesod.compiler.lower_special import expand_special
from edgesod.quantize.simulate import simulator

X = noise(2, 3, 6, 9)
REAL, HALF = torch.from_numpy(noise(4, 1, 1, 6, 9, seed=1)), torch.from_numpy(noise(5, seed=2))


def twice_read(x):
    spectrum = fft2(x)
    return ifft2(spectrum * REAL[0]).real + spectrum.abs()


FUSED = {
    "a bank of filters": lambda x: ifft2(fft2(x) * REAL).abs(),
    "a filter along one axis": lambda x: irfft2(HALF * rfft2(x, norm="ortho"), (6, 9), norm="ortho"),
    "a complex filter at run time": lambda x: ifft(fft(x) * torch.complex(x.cos(), x.sin())).imag,
}
LEFT = {
    "the spectrum has another reader": twice_read,
    "the filter reads the spectrum": lambda x: ifft2((z := fft2(x)) * z.real.sigmoid()).real,
    "the lengths differ": lambda x: irfft2(rfft2(x) * HALF, (6, 8)),
    "the axes differ": lambda x: ifft(fft2(x) * REAL).real,
    "the parts get different filters": lambda x: (
        ifft2(torch.complex((z := fft2(x)).real * x, z.imag * REAL[0, 0])).real
    ),
}


def plugin_graph(function, *arguments):
    return lowered(compiled(Function(function), X), "jetson", *arguments).graphs["tensorrt.onnx"]


@pytest.mark.parametrize("name", [*FUSED, *LEFT])
def test_a_filter_is_fused_and_a_near_miss_is_not(name):
    function = (FUSED | LEFT)[name]
    model = plugin_graph(function)
    assert [op_types(model).count(kind) for kind in ("SpectralFilter", "FFT")] == ([1, 0] if name in FUSED else [0, 2])
    expand_special(model, "jetson")
    assert_close(simulator(model)(X), eager(Function(function), X), 1e-4)


def test_a_plugin_between_casts_reads_and_writes_fp16():
    def function(x):
        return irfft2(rfft2(x.relu()) * x[..., :5].sigmoid(), (6, 9)) + x.tanh()

    model = plugin_graph(function, "fp16", [X])
    (node,) = (node for node in model.graph if node.op_type == "SpectralFilter")
    assert {value.dtype.numpy() for value in (*node.inputs, *node.outputs)} == {np.dtype(np.float16)}

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, lowered, noise
from onnx.reference import ReferenceEvaluator
from torch import nn

from edgesod.quantize.fp16 import convert_to_fp16
from edgesod.quantize.simulate import simulator


def types(model, op_type):
    return {node.outputs[0].dtype.name for node in model.graph if node.op_type == op_type}


def test_transforms_stay_in_fp32_whatever_calibration_saw():
    conv = nn.Conv2d(1, 1, 1)
    net = Function(lambda x, conv: conv(torch.fft.ifft2(torch.fft.fft2(x) * 0.5).abs()), conv=conv)
    ones = np.ones((1, 1, 384, 384), np.float32)
    result = lowered(compiled(net, ones), "jetson", "fp16", [ones * 1e-4])
    native, plugins = result.graphs.values()
    assert types(plugins, "SpectralFilter") == types(plugins, "Sqrt") == types(native, "MatMul") == {"FLOAT"}
    assert types(native, "Conv") == {"FLOAT16"}
    for x in (ones, 0 * ones):
        assert_close(result.backend()(x), eager(net, x), 2e-3)


def handwritten_norm(x):
    centred = x - x[:, :1]
    return centred / (centred * centred + 1).sqrt()


MASK = torch.tensor([0, -1e9, 0, -1e9])


@pytest.mark.parametrize(
    ("function", "x", "reason"),
    [
        (handwritten_norm, noise(1, 4, 4, 4) * 300, "overflow"),
        (lambda x: (x + MASK).softmax(2), noise(1, 4, 4, 4), "overflow"),
        (lambda x: x / (x * x + 1e-10).sqrt(), np.maximum(noise(1, 4, 4, 4), 0), "underflow"),
        (lambda x: x * (9e3 / x.sum((2, 3), keepdim=True)) * 9, np.ones((1, 1, 300, 300), np.float32), "overflow"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_what_fp16_would_break_stays_in_fp32(function, x, reason):
    model, expected = compiled(Function(function), x), eager(Function(function), x)
    result = lowered(model, "jetson", "fp16", [x])
    assert reason in result.facts["fp32_nodes"].values()
    assert_close(result.backend()(x), expected, 5e-3)
    convert_to_fp16(model, ())
    assert not np.allclose(simulator(model)(x), expected, atol=0.1)


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_the_simulator_rounds_as_real_fp16_does():
    x = np.append(noise(15), np.float32(300)).reshape(1, 1, 4, 4)
    convert_to_fp16(model := compiled(Function(lambda x: (x * x).sqrt() * 1.1 + x), x), ())
    (real,) = ReferenceEvaluator(ir.to_proto(model)).run(None, {"image": x})
    assert np.isinf(real).sum() == 1
    assert np.array_equal(simulator(model)(x), real)

"""Sums in 16 bits, on the inputs that come nearest to overflowing them."""

import numpy as np
import pytest
import torch
from helpers import needs_machine_code
from native_graphs import f32, graph_of, operators
from other_cpus import CPUS, imitated

from edgesod.quantize.cpu_convolution import Grid, layer_constants

pytestmark = needs_machine_code


def summing(kernel, zero, sides, after=lambda op, y: y, **geometry):
    """Every scale is 1, so the result is the sum itself."""
    grid = Grid(f32(1), np.uint8(zero))

    def layer(op, x):
        constants = layer_constants(op, kernel, 0, np.ones(len(kernel), f32), np.zeros(len(kernel)), grid)
        return after(op, op("Conv", grid.restore(op, grid.quantize(op, x)), *constants, **geometry))

    return graph_of(layer, sides)


def exact(x, kernel, **geometry):
    return torch.conv2d(torch.tensor(x).double(), torch.tensor(kernel).double(), **geometry).numpy()


def weights(*sides):
    return np.random.default_rng(0).integers(-64, 65, sides)


@pytest.mark.parametrize("cpu", ["AVX2", "AVX-512"])
@pytest.mark.parametrize(("steps", "zero"), [(4, 0), (4, 3), (4, 128), (4, 255), (3, 128), (5, 0)])
@pytest.mark.parametrize("halves", [[0], [1], [0, 1]], ids=["first half", "second half", "whole run"])
def test_inputs_in_line_with_the_heaviest_weights_overflow_nothing(steps, halves, zero, cpu, monkeypatch):
    """The bound is tight for these, and each row is one level further from the zero point."""
    kernel, run = weights(256, 2, steps, 14, 2) // 2, (slice(None), slice(None), 7)
    kernel[(5, *run)], kernel[(6, *run)] = 64, -64
    x = np.zeros((2, steps, 14, 2, 256, 12), f32)
    x[halves, :, 7] = (np.arange(256) - zero)[:, None]
    x, kernel = x.reshape(1, -1, 256, 12), kernel.reshape(256, -1, 1, 1)
    model = summing(kernel, zero, x.shape)
    assert "runs" in operators(model, CPUS[cpu])
    assert np.array_equal(imitated(model, CPUS[cpu], monkeypatch)(x), exact(x, kernel))


@pytest.mark.parametrize("zero", [0, 101])
@pytest.mark.parametrize("order", [[0, 1, 2, 3], [0, 2, 3, 1], [1, 3, 0, 2]])
@pytest.mark.parametrize("taps", [1, 3])
def test_one_bright_pixel_slows_its_whole_tile(taps, order, zero, monkeypatch):
    random, kernel = np.random.default_rng(1), weights(300, 96, taps, taps)
    kernel[::7] = 64
    x = random.integers(0, 9, (2, 96, 23, 25)) + random.choice([0, 40, 145], (2, 1, 23, 25), p=[0.94, 0.03, 0.03])
    geometry = {"strides": [2, 2], "pads": [taps // 2] * 4}
    model = summing(kernel, zero, x.shape, lambda op, y: op("Transpose", y, perm=order), **geometry)
    assert "runs" in operators(model, CPUS["AVX2"])
    expected = exact(x, kernel, stride=2, padding=taps // 2).transpose(order)
    assert np.array_equal(imitated(model, CPUS["AVX2"], monkeypatch)(x.astype(f32)), expected)


@pytest.mark.parametrize(("outputs", "inputs", "cpu"), [(256, 128, "AVX-VNNI"), (8, 128, "AVX2"), (256, 112, "AVX2")])
def test_a_layer_that_would_gain_nothing_keeps_single_steps(outputs, inputs, cpu):
    found = operators(summing(weights(outputs, inputs, 1, 1), 0, (1, inputs, 12, 12)), CPUS[cpu])
    assert found & {"bytes", "runs"} == {"bytes"}

"""Convolutions as machine code, against ONNX Runtime."""

import math

import numpy as np
import pytest
from helpers import assert_close, native, needs_machine_code, noise
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from native_graphs import GRID, check, f32, graph_of, integer_layer, nests
from other_cpus import CPUS, imitated

from edgesod.graph import serialise
from edgesod.native.compile import compile_graph
from edgesod.quantize.cpu_convolution import layer_constants
from edgesod.runtime.onnx_backend import OnnxBackend

pytestmark = needs_machine_code


def integer_graph(sides, outputs, taps, group=1, **geometry):
    kernel = np.random.default_rng(0).integers(-64, 65, (outputs, sides[1] // group, *taps))
    return graph_of(
        lambda op, x: integer_layer(op, GRID.restore(op, GRID.quantize(op, x)), kernel, group=group, **geometry), sides
    )


def check_integers(backend, model):
    """A sum that lies halfway between two levels may go either way."""
    x = 2 * noise(*backend.input_shape)
    x = (np.rint(x / GRID.scale) * GRID.scale).astype(f32)
    steps = np.abs(backend(x) - OnnxBackend(serialise(model))(x)) / GRID.scale
    assert steps.max() <= 1
    assert steps.sum() <= 2 + steps.size / 30


def most_stores(model, cpu):
    """A minimal filter stores each place of its tiles."""
    return max(len(nest.stores) for nest in nests(model, cpu))


LAYERS = {
    "image": ((1, 3, 21, 23), 32, (3, 3), {"strides": [2, 2], "pads": [1] * 4}, None),
    "pointwise": ((2, 40, 5, 7), 100, (1, 1), {}, None),
    "to one plane": ((1, 32, 9, 9), 1, (3, 3), {"pads": [1] * 4}, None),
    "depthwise": ((1, 24, 9, 13), 24, (5, 5), {"group": 24, "pads": [2] * 4}, None),
    "grouped": ((1, 18, 6, 6), 12, (3, 1), {"group": 3}, None),
    "in panels": ((1, 1024, 2, 3), 512, (1, 1), {}, None),
    "in panels, by halves": ((1, 1024, 13, 19), 512, (1, 1), {}, None),
    "tiles": ((1, 33, 19, 15), 36, (3, 3), {"pads": [1, 0, 1, 1]}, 36),
    "tiles in pieces": ((2, 32, 27, 23), 24, (3, 3), {"pads": [1] * 4}, 36),
    "dilated tiles": ((1, 32, 23, 35), 32, (3, 3), {"pads": [3] * 4, "dilations": [3, 3]}, 36),
    "tiles of two rows": ((3, 64, 4, 42), 64, (3, 3), {}, 24),
    "five taps": ((1, 96, 20, 25), 96, (5, 5), {}, 40),
    "five taps by three": ((1, 64, 21, 18), 64, (5, 3), {}, 36),
    "tiles of one column": ((1, 128, 18, 17), 128, (3, 2), {}, 12),
}


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("layer", LAYERS)
def test_an_integer_layer_is_exact_on_each_kind_of_cpu(layer, cpu, monkeypatch):
    *sizes, geometry, places = LAYERS[layer]
    model, cpu = integer_graph(*sizes, **geometry), CPUS[cpu]
    assert most_stores(model, cpu) == (places if places and not cpu.vnni else 1)
    check_integers(imitated(model, cpu, monkeypatch), model)
    assert compile_graph(model, cpu).code.startswith(b"\x7fELF")


@pytest.mark.parametrize(("channels", "taps", "places"), [(128, 3, 36), (512, 3, 24), (64, 5, 37)])
def test_the_largest_weights_and_inputs_overflow_no_filter(channels, taps, places):
    """Each output has one sign, and the image holds each pattern of extremes that a transform could meet."""
    kernel = np.full((64, channels, taps, taps), 64) * np.resize([1, -1], (64, 1, 1, 1))
    steps = np.full(64, 2.0 ** -math.ceil(math.log2(64 * kernel[0].size) + 1), f32)

    def layer(op, x):
        weights = layer_constants(op, kernel, 0, steps, np.zeros(64), GRID)
        return GRID.restore(op, GRID.quantize(op, op("Conv", GRID.restore(op, GRID.quantize(op, x)), *weights)))

    signs = np.concatenate([np.ones(12), np.resize([1, 1, -1, -1], 12), np.sign(noise(24))])
    x = np.broadcast_to(9 * np.outer(signs, signs), (1, channels, 48, 48)).astype(f32)
    model = graph_of(layer, x.shape)
    assert most_stores(model, CPUS["AVX2"]) == places
    assert_close(native(model)(x), OnnxBackend(serialise(model))(x), 1.01 * GRID.scale)


@settings(max_examples=25, derandomize=True, deadline=None, database=None, phases=[Phase.generate])
@given(st.data())
def test_a_random_convolution_matches(data):
    def pair(low, high):
        return [data.draw(st.integers(low, high)) for _ in range(2)]

    group, (inputs, outputs), taps, dilations = (
        data.draw(st.sampled_from([1, 1, 2, 9])),
        pair(1, 20),
        pair(1, 4),
        pair(1, 3),
    )
    sides = (data.draw(st.integers(1, 2)), group * inputs, *pair(11, 23))
    geometry = {"group": group, "dilations": dilations, "strides": pair(1, 2), "pads": pair(0, 2) + pair(0, 2)}
    model = integer_graph(sides, group * outputs, taps, **geometry)
    check_integers(native(model), model)
    kernel = noise(group * outputs, inputs, *taps)
    check(lambda op, x: op("Conv", x, kernel, noise(len(kernel)), **geometry), *sides)

"""Functions from bytes to bytes as tables."""

import math

import numpy as np
import pytest
from helpers import native, needs_machine_code, noise
from native_graphs import GRID, f32, graph_of, integer_layer, nests, operators
from other_cpus import CPUS, imitated

from edgesod.graph import serialise
from edgesod.native import lookup
from edgesod.native.expressions import Apply, walk
from edgesod.quantize.cpu_convolution import Grid
from edgesod.runtime.onnx_backend import OnnxBackend

pytestmark = needs_machine_code
FINE = Grid(f32(1 / 50), np.uint8(9))


def rounded(op, x, grid=GRID):
    return grid.restore(op, grid.quantize(op, x))


def gelu(op, x):
    return rounded(op, op("Gelu", rounded(op, x)), FINE)


def twice(op, x):
    return gelu(op, op("Sub", gelu(op, x), f32(2)))


def silu(op, x):
    return rounded(op, op("Mul", x := rounded(op, x), rounded(op, op("Sigmoid", x), FINE)), FINE)


def between_layers(op, x):
    kernel = np.random.default_rng(0).integers(-64, 65, (6, 6, 1, 1))
    return integer_layer(op, rounded(op, op("Gelu", integer_layer(op, rounded(op, x), kernel))), kernel)


def of_two(op, x):
    return rounded(op, op("Gelu", op("Add", rounded(op, x), rounded(op, x, FINE))))


@pytest.mark.parametrize("cpu", ["AVX2", "AVX-512 VNNI"])
@pytest.mark.parametrize("function", [gelu, twice, silu, between_layers])
@pytest.mark.parametrize("sides", [(1, 6, 32, 32), (3, 6, 37, 7)])
def test_a_table_gives_the_very_bytes_that_arithmetic_does(sides, function, cpu, monkeypatch):
    model, x = graph_of(function, sides), (np.resize(np.arange(257) - 101, sides) / 32).astype(f32)
    monkeypatch.setattr(lookup, "LOOKUP", 32 * 16 // CPUS[cpu].lanes)
    assert "lookup" in operators(model, CPUS[cpu])
    by_table = imitated(model, CPUS[cpu], monkeypatch)(x)
    monkeypatch.setattr(lookup, "LOOKUP", math.inf)
    assert np.array_equal(by_table, native(model)(x))
    assert np.abs(by_table - OnnxBackend(serialise(model))(x)).mean() < GRID.scale / 10 < by_table.std()


def test_a_function_of_a_table_and_its_source_is_one_table():
    ((_, last),) = nests(graph_of(silu, (5000,)), CPUS["AVX2"])[-1].stores
    assert [part.op for part in walk(last) if isinstance(part, Apply)].count("mul") <= 1
    assert "lookup" in operators(graph_of(silu, (5000,)), CPUS["AVX2"])


@pytest.mark.parametrize("count", [1, 3, 9, 20])
def test_a_few_of_a_tables_results_can_be_read(count):
    def some(op, x):
        return op("Slice", gelu(op, x), *(np.array([end]) for end in (5, 5 + count)))

    model, x = graph_of(some, (5000,)), 2 * noise(5000)
    assert "lookup" in operators(model, CPUS["AVX2"])
    assert np.allclose(native(model)(x), OnnxBackend(serialise(model))(x))


@pytest.mark.parametrize(
    ("function", "count"),
    [(gelu, 300), (of_two, 5000), (lambda op, x: rounded(op, op("Relu", rounded(op, x)), FINE), 5000)],
    ids=["few elements", "two sources", "cheap"],
)
def test_other_functions_are_computed(function, count):
    assert "lookup" not in operators(graph_of(function, (count,)), CPUS["AVX2"])

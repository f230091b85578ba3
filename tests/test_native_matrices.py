"""Matrix products and attention as machine code, against ONNX Runtime."""

from functools import partial

import numpy as np
import pytest
from helpers import assert_close, needs_machine_code, noise
from native_graphs import GRID, check, f32, graph_of, nests, operators
from other_cpus import CPUS, imitated

from edgesod.graph import ints, serialise
from edgesod.native.symmetry import find_symmetry
from edgesod.runtime.onnx_backend import OnnxBackend

pytestmark = needs_machine_code


def kernels(function, *sides):
    return nests(graph_of(function, sides), CPUS["AVX2"])


def turned(op, x):
    return op("Transpose", x, perm=[0, 1, 3, 2])


def fourier(length, kind):
    angles = 2 * np.pi * np.outer(*[np.arange(length)] * 2) / length
    cos, sin = f32(np.cos(angles)), f32(np.sin(angles))
    real = np.hstack([cos[:, : length // 2 + 1], -sin[:, : length // 2 + 1]])
    return {"real": real, "inverse": real.T, "complex": np.block([[cos, -sin], [sin, cos]])}[kind]


@pytest.mark.parametrize(
    ("length", "kind", "share"),
    [(80, "real", 0.27), (80, "complex", 0.27), (80, "inverse", 0.52), (97, "real", 0.51), (75, "complex", 0.51)],
)
def test_a_transform_is_folded_by_its_symmetry_from_either_side(length, kind, share):
    matrix = fourier(length, kind)
    assert sum(group.weights.size for group in find_symmetry(matrix).groups) < share * matrix.size
    for function, sides in (
        (lambda op, x: op("MatMul", turned(op, x), matrix), (2, 3, len(matrix), 37)),
        (lambda op, x: op("MatMul", matrix.T.copy(), x), (1, 2, len(matrix), 48)),
    ):
        assert max(len(nest.stores) for nest in kernels(function, *sides)) > 1
        check(function, *sides, tolerance=2e-6)


@pytest.mark.parametrize(
    "matrix",
    [noise(64, 64), np.zeros((64, 64)), np.full((64, 64), np.inf), np.sign(noise(8, 200))],
    ids=["unlike rows", "zeros", "infinite", "too many patterns"],
)
def test_a_matrix_without_symmetry_is_left_alone(matrix):
    assert find_symmetry(matrix) is None


def test_a_row_that_is_slightly_off_is_not_folded():
    matrix = fourier(80, "real")
    matrix[7, 11] += 2e-6
    found = find_symmetry(matrix)
    assert found is None or [7] * 4 in found.rows.tolist()


def test_a_faint_column_keeps_its_signs():
    gains = f32(10.0 ** -(np.arange(82) % 10))
    matrix = fourier(80, "real") * gains
    check(lambda op, x: op("Div", op("MatMul", turned(op, x), matrix), gains), 1, 2, 80, 48, tolerance=2e-6)


def attention(op, x, values=None, keys=None, axis=-1):
    keys = x if keys is None else op("Gather", x, np.arange(keys), axis=2)
    powers = op("Softmax", op("Mul", op("MatMul", x, turned(op, keys)), f32(3)), axis=axis)
    return op("MatMul", powers, keys if values is None else values)


def tangled(op, x):
    """Its rows are stored apart in a way that no piece of them repeats."""
    scores = op("Gather", x, np.random.default_rng(0).permutation(150), axis=2)
    return op("MatMul", op("Softmax", scores), noise(40, 9))


def read_twice(op, x):
    powers = op("Softmax", op("MatMul", x, turned(op, x)))
    return op("Concat", op("MatMul", powers, x), powers, axis=3)


ATTENTION = {
    "among all": (attention, (2, 3, 101, 12), True),
    "to few keys": (lambda op, x: attention(op, x, keys=16), (1, 2, 997, 8), True),
    "with learnt values": (lambda op, x: attention(op, x, noise(128, 64)), (1, 2, 128, 7), True),
    "with one value": (lambda op, x: attention(op, x, noise(128)), (1, 2, 128, 7), False),
    "of few queries a head": (attention, (4, 9, 17, 4), True),
    "of shuffled scores": (tangled, (1, 2, 150, 40), True),
    "small": (attention, (1, 1, 30, 8), False),
    "over columns": (lambda op, x: attention(op, x, axis=2), (2, 3, 101, 12), False),
    "with more heads of values": (lambda op, x: attention(op, x, noise(3, 128, 5)), (1, 1, 128, 7), False),
    "that is read twice": (read_twice, (2, 3, 101, 12), False),
}


@pytest.mark.parametrize("case", ATTENTION)
def test_attention_runs_in_pieces_where_it_can(case):
    function, sides, in_pieces = ATTENTION[case]
    assert any(nest.pinned for nest in kernels(function, *sides)) == in_pieces
    check(function, *sides, tolerance=1e-4)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("length", "op_name"), [(2, "add"), (64, "shorts"), (33, "shorts")])
def test_a_product_of_rounded_matrices_is_exact(length, op_name, cpu, monkeypatch):
    def function(op, x):
        x = GRID.restore(op, GRID.quantize(op, x))
        keys = op("Mul", turned(op, op("Slice", x, ints(3), ints(67), ints(2))), f32(-0.5))
        return op("Concat", op("MatMul", x, keys), op("MatMul", op("Mul", x, f32(4)), keys), axis=2)

    model, x = graph_of(function, (1, 2, 71, length)), 5 * noise(1, 2, 71, length)
    assert {fold.op for nest in nests(model, CPUS[cpu]) for fold in nest.reductions} == {op_name}
    assert_close(imitated(model, CPUS[cpu], monkeypatch)(x), OnnxBackend(serialise(model))(x), 1e-9)


def rounded_attention(op, x, gain=1.0):
    """One rounded number makes it an integer graph. The heads' values differ in size by far."""
    faint = op("Mul", GRID.restore(op, GRID.quantize(op, op("ReduceMax", x))), f32(0))
    x = op("Relu", x)
    sizes = f32([1e-9, 1, 1e9]).reshape(3, 1, 1)
    scores = op("Mul", op("MatMul", x, turned(op, x)), f32(gain))
    return op("Add", op("Div", op("MatMul", op("Softmax", scores), op("Mul", x, sizes)), sizes), faint)


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize(("count", "length"), [(64, 32), (121, 17)])
@pytest.mark.parametrize("gain", [0.0, 0.2, 2.0])
def test_attention_in_an_integer_graph_is_close_in_shorts(gain, count, length, cpu, monkeypatch):
    model, x = graph_of(partial(rounded_attention, gain=gain), (1, 3, count, length)), noise(1, 3, count, length)
    x[:, :, :2], x[:, :, 0, 0], x[..., -1] = 0, 4, 0  # a row with all its length in one place, and empty ones
    assert [fold.op for nest in nests(model, CPUS[cpu]) for fold in nest.reductions].count("shorts") == 2
    assert_close(imitated(model, CPUS[cpu], monkeypatch)(x), OnnxBackend(serialise(model))(x), 3e-3)


def test_attention_in_a_float_graph_stays_in_float():
    assert "shorts" not in operators(graph_of(attention, (1, 3, 64, 32)), CPUS["AVX2"])


@pytest.mark.parametrize("rounded", [False, True])
def test_heads_that_are_a_layers_channels_are_taken_apart(rounded):
    def function(op, x):
        x = op("Conv", x, noise(32, 32, 1, 1) / 30)
        return attention(op, GRID.restore(op, GRID.quantize(op, x)) if rounded else x)

    products = [nest for nest in kernels(function, 1, 32, 64, 64) if nest.pinned and nest.tile.across]
    assert products
    assert sum(nest.cycles for nest in products) < 2 * 32 * 64**3 / 10
    check(function, 1, 32, 64, 64, tolerance=2e-2 if rounded else 1e-4)

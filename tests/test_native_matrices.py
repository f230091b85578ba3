"""Matrix products and attention as machine code, against ONNX Runtime."""

import numpy as np
import pytest
from helpers import assert_close, needs_machine_code, noise
from native_graphs import GRID, check, f32, graph_of, nests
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
@pytest.mark.parametrize(("length", "op_name"), [(2, "shorts"), (64, "shorts"), (33, "add")])
def test_a_product_of_rounded_matrices_is_exact(length, op_name, cpu, monkeypatch):
    def function(op, x):
        x = GRID.restore(op, GRID.quantize(op, x))
        keys = op("Mul", turned(op, op("Slice", x, ints(3), ints(67), ints(2))), f32(-0.5))
        return op("Concat", op("MatMul", x, keys), op("MatMul", op("Mul", x, f32(4)), keys), axis=2)

    model, x = graph_of(function, (1, 2, 71, length)), 5 * noise(1, 2, 71, length)
    assert {fold.op for nest in nests(model, CPUS[cpu]) for fold in nest.reductions} == {op_name}
    assert_close(imitated(model, CPUS[cpu], monkeypatch)(x), OnnxBackend(serialise(model))(x), 1e-9)

"""Machine code against ONNX Runtime, on small graphs of one operator or a few."""

import math
from functools import partial, reduce

import numpy as np
import onnx_ir as ir
import pytest
from helpers import assert_close, native, needs_machine_code, noise
from native_graphs import GRID, check, f32, graph_of, nests
from other_cpus import CPUS

from edgesod.graph import ints
from edgesod.native.rules import RULES

pytestmark = needs_machine_code


def truth(op, condition):
    return op("Cast", condition, to=ir.DataType.FLOAT)


def other(op, x):
    return op("Gather", op("Round", x), ints(0), axis=2)


def positive(op, x):
    return op("Add", op("Abs", x), f32(0.1))


def warped(op, x, source=None, **options):
    grid = op("Slice", op("Transpose", x, perm=[0, 1, 3, 2]), ints(1), ints(3), ints(3))
    return op("GridSample", x if source is None else source, grid, **options)


UNARY = (
    "Abs Atan Ceil Celu Cos Elu Erf Exp Floor Gelu HardSigmoid HardSwish Identity LeakyRelu Mish Neg Relu Round Selu "
    "Sigmoid Sign Sin Softplus Tanh"
)
CASES = {
    **{name: lambda op, x, name=name: op(name, x) for name in UNARY.split()},
    **{name: lambda op, x, name=name: op(name, positive(op, x)) for name in ("Log", "Reciprocal", "Sqrt")},
    **{
        name: lambda op, x, name=name: op(name, x, positive(op, other(op, x)))
        for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "PRelu")
    },
    **{
        name: lambda op, x, name=name: truth(op, op(name, op("Round", x), other(op, x)))
        for name in ("Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Equal")
    },
    **{
        name: lambda op, x, name=name: truth(
            op, op(name, op("Less", x, f32(1)), op("Not", op("Less", x, other(op, x))))
        )
        for name in ("And", "Or")
    },
    **{
        f"{name} over {axes}": lambda op, x, name=name, axes=axes: op(name, x, ints(*axes), keepdims=len(axes) % 2)
        for name in ("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin", "ReduceL1", "ReduceL2", "ReduceLogSumExp")
        for axes in ([1], [-1], [0, 2])
    },
    **{
        f"Pad {mode}": lambda op, x, mode=mode: op("Pad", x, ints(0, 0, 2, 1, 0, 0, 0, 3), f32(0.5), mode=mode)
        for mode in ("constant", "reflect", "edge", "wrap")
    },
    **{
        f"Resize {mode} {rule} to {size}": lambda op, x, mode=mode, rule=rule, size=size: op(
            "Resize",
            x,
            None,
            None,
            ints(2, 8, *size),
            mode=mode,
            coordinate_transformation_mode=rule,
            nearest_mode="floor",
        )
        for mode, rule in [("nearest", "asymmetric"), ("linear", "pytorch_half_pixel"), ("linear", "align_corners")]
        for size in ([14, 36], [23, 5], [1, 19])
    },
    **{
        f"{name} {sorted(more)}": lambda op, x, name=name, more=more: op(name, x, kernel_shape=[3, 2], **more)
        for name in ("MaxPool", "AveragePool")
        for more in ({}, {"pads": [1, 0, 1, 1]}, {"strides": [3, 4], "ceil_mode": 1}, {"dilations": [2, 3]})
    },
    **{
        f"Resize {more} to {size}": lambda op, x, more=more, size=size: op(
            "Resize", x, None, None, ints(2, 8, *size), **more
        )
        for more in (
            {"mode": "cubic"},
            {"mode": "cubic", "coordinate_transformation_mode": "align_corners"},
        )
        for size in ([14, 36], [3, 5])
    },
    **{
        f"GridSample {mode} {corners}": partial(warped, padding_mode=mode, align_corners=corners)
        for mode in ("zeros", "border")
        for corners in (0, 1)
    },
    **{
        f"CumSum {axis} {more}": lambda op, x, axis=axis, more=more: op("CumSum", x, np.int64(axis), **more)
        for axis, more in [(1, {}), (-1, {"reverse": 1}), (2, {"exclusive": 1}), (0, {"exclusive": 1, "reverse": 1})]
    },
    **{
        f"Pow {exponent}": lambda op, x, exponent=exponent: op(
            "Pow", positive(op, x) if exponent % 1 else x, f32(exponent)
        )
        for exponent in (-3, -0.5, 0.3, 1, 2.5, 7, 20)
    },
    **{
        f"{name} {axis}": lambda op, x, name=name, axis=axis: op(name, op("Mul", x, f32(40)), axis=axis)
        for name in ("Softmax", "LogSoftmax")
        for axis in (1, -1)
    },
    **{
        f"DepthToSpace {mode}": lambda op, x, mode=mode: op("DepthToSpace", x, blocksize=2, mode=mode)
        for mode in ("DCR", "CRD")
    },
    "AveragePool with pads": lambda op, x: op("AveragePool", x, kernel_shape=[3, 3], pads=[1] * 4, count_include_pad=1),
    "Resize by a fraction": lambda op, x: op("Resize", x, None, f32([1, 1, 1.5, 0.7]), mode="linear"),
    "GlobalAveragePool": lambda op, x: op("GlobalAveragePool", x),
    "Gelu by tanh": lambda op, x: op("Gelu", x, approximate="tanh"),
    "Pow": lambda op, x: op("Add", op("Pow", x, f32(3)), op("Pow", positive(op, x), x)),
    "Clip": lambda op, x: op("Clip", op("Clip", x, f32(-1)), None, f32(0.5)),
    "Where": lambda op, x: op("Where", op("IsNaN", op("Sqrt", x)), other(op, x), x),
    "Cast": lambda op, x: truth(op, op("Cast", op("Round", x), to=ir.DataType.BOOL)),
    "Slice": lambda op, x: op("Slice", x, ints(-1, 1), ints(-99, 99), ints(3, 1), ints(-2, 3)),
    "Split": lambda op, x: op(
        "Concat", *op.node("Split", [x, ints(5, 13)], {"axis": -1}, outputs=2).outputs[::-1], axis=3
    ),
    "ScatterND": lambda op, x: op("ScatterND", x, np.array([[1, 2], [0, -1]]), op("Gather", x, np.int64(3), axis=1)),
    "ScatterElements": lambda op, x: op("ScatterElements", x, np.full((2, 8, 1, 18), 4), other(op, x), axis=-2),
    "Tile": lambda op, x: op("Tile", op("Relu", x), ints(1, 2, 1, 3)),
    "GatherND": lambda op, x: op("GatherND", x, np.array([[[1, 2], [0, -1], [1, 2]]])),
    "IsInf": lambda op, x: truth(op, op("IsInf", op("Div", x, other(op, x)), detect_negative=0)),
    "Celu and Elu with a factor": lambda op, x: op("Elu", op("Celu", x, alpha=0.5), alpha=2.0),
    "GridSample of integers": lambda op, x: warped(op, x, GRID.restore(op, GRID.quantize(op, x))),
    "GridSample of one row of constants": lambda op, x: warped(op, x, noise(2, 1, 1, 5)),
    "a long chain": lambda op, x: reduce(lambda x, _: op("Abs", op("Sub", x, f32(0.001))), range(400), x),
    "Expand": lambda op, x: op("Expand", op("Unsqueeze", x, ints(2)), ints(3, 1, 1)),
    "a tangled reshape": lambda op, x: op("Relu", op("Reshape", op("Transpose", x), ints(-1, 21, 4))),
    "Flatten": lambda op, x: op("Flatten", op("Squeeze", other(op, x), ints(2))),
    "Gemm": lambda op, x: op("Gemm", op("Flatten", x), noise(5, 1008), noise(5), transB=1),
    "MatMul": lambda op, x: op("MatMul", op("Softmax", op("MatMul", x, op("Transpose", x, perm=[0, 1, 3, 2]))), x),
    "MatMul by vectors": lambda op, x: op("MatMul", noise(8), op("MatMul", x, noise(18))),
    "Conv of sequences": lambda op, x: op("Conv", op("Reshape", x, ints(2, 8, -1)), noise(3, 8, 5), pads=[1, 2]),
    "LayerNormalization": lambda op, x: op("LayerNormalization", x, noise(7, 18), noise(7, 18), axis=2),
    "InstanceNormalization": lambda op, x: op("InstanceNormalization", x, noise(8), noise(8, seed=1)),
    "BatchNormalization": lambda op, x: op("BatchNormalization", x, *noise(3, 8), noise(8) ** 2 + 1),
    "rounding": lambda op, x: GRID.restore(op, op("Clip", GRID.quantize(op, op("Mul", x, x)), np.uint8(105))),
    "rounding the huge": lambda op, x: GRID.restore(op, GRID.quantize(op, op("Mul", x, f32(2**40)))),
}


@pytest.mark.parametrize("case", CASES)
def test_an_operator_matches_onnx_runtime(case):
    check(CASES[case], 2, 8, 7, 18)


def test_every_operator_has_a_case():
    assert {node.op_type for case in CASES.values() for node in graph_of(case, (2, 8, 7, 18)).graph} == set(RULES)


@pytest.mark.parametrize(
    ("name", "exact", "reach", "relative"),
    [
        ("Exp", np.exp, 87, True),
        ("Erf", np.vectorize(math.erf), 1e3, False),
        ("Gelu", lambda x: x * np.vectorize(math.erfc)(-x / math.sqrt(2)) / 2, 1e3, False),
        ("Sigmoid", lambda x: 0.5 + np.tanh(x / 2) / 2, 1e3, False),
        ("Tanh", np.tanh, 1e3, True),
        ("Softplus", partial(np.logaddexp, 0), 1e3, False),
        ("Mish", lambda x: x * np.tanh(np.logaddexp(0, x)), 1e3, False),
        ("Sin", np.sin, 1e4, False),
        ("Cos", np.cos, 1e4, False),
        ("Atan", np.arctan, 1e9, False),
    ],
)
def test_a_function_is_within_two_millionths(name, exact, reach, relative):
    x = np.concatenate([np.linspace(-5, 5, 20001), *np.outer([-1, 1], np.geomspace(1e-9, reach, 20000))]).astype(f32)
    backend, expected = native(graph_of(lambda op, x: op(name, x), x.shape)), exact(x.astype(float))
    scale = np.where(expected == 0, 1, expected) if relative else 1
    assert_close(backend(x) / scale, expected / scale, 2e-6)
    assert np.isnan(backend(x * np.nan)).all()


def test_a_logarithm_is_within_a_millionth_and_keeps_its_special_values():
    x = np.concatenate([np.geomspace(2e-38, 3e38, 20000), np.linspace(0.5, 2, 20001), [1, 0, -0.0, -1, np.inf, np.nan]])
    found = native(graph_of(lambda op, x: op("Log", x), x.shape))(x := x.astype(f32))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(found, np.log(x.astype(float)), rtol=1e-6)


@pytest.mark.parametrize("mode", ["zeros", "border"])
def test_sampling_reads_nothing_outside_the_map(mode):
    grid = np.resize(f32([np.nan, 1e30, -np.inf, 0, np.inf, -3e9, 0.5]), (1, 7, 9, 2))
    model = graph_of(lambda op, x: op("GridSample", np.ones((1, 8, 5, 6), f32), x, padding_mode=mode), grid.shape)
    reads = (np.abs(grid) <= (np.inf if mode == "border" else 1)).all(3)
    assert_close(native(model)(grid), np.broadcast_to(reads, (1, 8, 7, 9)), 1e-6)


@pytest.mark.parametrize(("after", "kernels"), [(lambda op, y: y, 1), (lambda op, y: op("Transpose", y), 2)])
def test_readers_that_join_again_share_a_kernel_with_their_source(after, kernels):
    def silu(op, x):
        return op("Mul", y := op("MatMul", x, noise(16, 16)), after(op, op("Sigmoid", y)))

    check(silu, 16, 16)
    assert len(nests(graph_of(silu, (16, 16)), CPUS["AVX2"])) == kernels


def test_a_margin_is_shared_only_by_those_that_want_its_filling():
    def readers(op, x):
        x, window = op("Sub", x, f32(9)), {"kernel_shape": [3, 3], "pads": [1] * 4}
        halves = op.node("Split", [x], {"axis": 2, "num_outputs": 2}, outputs=2).outputs
        parts = [op("MaxPool", x, **window), *(op("Conv", one, noise(4, 4, 3, 3), **window) for one in (x, *halves))]
        return op("Concat", *parts, axis=2)

    check(readers, 1, 4, 6, 9)

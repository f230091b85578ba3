"""Operators that sum or compare many elements."""

import numpy as np
import onnx_ir as ir

from edgesod.graph import only_consumer, operand, shape
from edgesod.native import matrices, moves, products, reductions
from edgesod.native.attention import attend
from edgesod.native.expressions import Expr, UnsupportedError, apply, known
from edgesod.native.products import Rounded
from edgesod.native.values import Call, Rule, sides, stored_array, suits_kernels
from edgesod.native.windows import Windows, per_output

MAX_RUNNING = 1024


def _planar(call: Call, x: Expr) -> Expr:
    """A sequence as a map of one row."""
    return call.program.reshape(x, (*x.shape[:2], 1, x.shape[2])) if len(x.shape) == 3 else x


def _windows(call: Call, taps: tuple[int, ...] | None = None) -> Windows:
    if (rank := len(call.shape) - 2) > 2 or call.get("auto_pad", "NOTSET") != "NOTSET":
        raise UnsupportedError(f"a {call.node.op_type} over volumes, or one that pads itself")
    lists = call.shape[2:], taps or call.get("kernel_shape"), call.get("strides", ()), call.get("dilations", ())
    size, *steps = ((1, 1, *one)[-2:] for one in lists)
    pads = call.get("pads", [0] * 2 * rank)
    pads = pads if rank == 2 else (0, pads[0], 0, pads[1])
    return Windows((*call.shape[:2], *size), steps[0], steps[1], steps[2], pads, call.get("group", 1))


def _rounded(call: Call, outputs: int) -> Rounded | None:
    """The weights as they are stored, if that is as symmetric integers."""
    maker = operand(call.node, 1).producer()
    if maker is None or maker.op_type != "DequantizeLinear" or (kernel := stored_array(maker.inputs[0])) is None:
        return None
    own = Call(maker, call.program, call.values)
    if kernel.dtype != np.int8 or (own.has(2) and own.array(2).any()):
        raise UnsupportedError("weights that are not symmetric bytes")
    return Rounded(kernel, np.resize(own.array(1), outputs), call.array(2) if call.has(2) else np.zeros(outputs))


def _convolve(call: Call) -> Expr:
    windows = _windows(call, shape(call.node.inputs[1])[2:])
    if layer := _rounded(call, call.shape[1]):
        return products.convolve_integers(call.program, call[0], layer, windows, call.next_grid, call.margin)
    result = products.convolve(call.program, _planar(call, call[0]), _planar(call, call[1]), windows)
    return result + per_output(call.program.settle(call[2]), result) if call.has(2) else result


def _gemm(call: Call) -> Expr:
    left, (rows, outputs) = moves.transpose(call[0], [1, 0]) if call.get("transA") else call[0], call.shape
    if (call.get("alpha", 1.0), call.get("beta", 1.0)) != (1, 1):
        raise UnsupportedError("a Gemm with factors")
    if layer := _rounded(call, outputs):
        kernel = (layer.kernel if call.get("transB") else layer.kernel.T)[..., None, None]
        column = moves.spread(left, (1, left.shape[1], 1, rows), [3, 1])
        layer, windows = Rounded(kernel, layer.scales, layer.bias), Windows((1, outputs, 1, rows))
        return moves.transpose(products.convolve_integers(call.program, column, layer, windows, None), [0, 2, 3, 1])
    result = matrices.multiply(call.program, left, moves.transpose(call[1], [1, 0]) if call.get("transB") else call[1])
    return result + moves.spread(call.program.settle(call[2]), call.shape) if call.has(2) else result


def _is_attention(node: ir.Node | None) -> bool:
    """Whether it is a softmax of rows that only a matrix product reads. That product's rule then does both."""
    if node is None or node.op_type != "Softmax" or (after := only_consumer(node.outputs[0])) is None:
        return False
    own = sides(node.outputs[0])
    if after.op_type != "MatMul" or after.inputs[1] is node.outputs[0] or len(own) < 2:
        return False
    if not suits_kernels(operand(after, 1)):
        return False
    return node.attributes.get_int("axis", -1) in (-1, len(own) - 1) and sides(after.outputs[0])[:-1] == own[:-1]


def _softmax(call: Call) -> Expr:
    return call[0] if _is_attention(call.node) else reductions.softmax(call.program, call[0], call.get("axis", -1))


def _matmul(call: Call) -> Expr:
    left, right = call.operands()
    left = moves.reshape(left, (1, *left.shape)) if len(left.shape) == 1 else left
    right = moves.reshape(right, (*right.shape, 1)) if len(right.shape) == 1 else right
    if _is_attention(operand(call.node, 0).producer()):
        return attend(call.program, left, right)
    after = only_consumer(call.node.outputs[0])
    while after is not None and after.op_type in ("Add", "Mul", "Div", "Reshape", "Where"):
        after = only_consumer(after.outputs[0])
    return matrices.multiply(call.program, left, right, is_scores=_is_attention(after))


def _axes(call: Call) -> list[int]:
    listed = call.array(1).tolist() if call.has(1) else []
    return listed or ([] if call.get("noop_with_empty_axes") else list(range(len(call[0].shape))))


def _length(call: Call) -> Expr:
    return apply("sqrt", reductions.over(call.program, "add", call[0] * call[0], _axes(call)))


def _running_sum(call: Call) -> Expr:
    """As a product with a triangle of ones."""
    x, order = call[0], list(range(len(call.shape)))
    if x.shape[axis := call.array(1).item()] > MAX_RUNNING:
        raise UnsupportedError(f"a CumSum of over {MAX_RUNNING} elements")
    ones = np.tri(x.shape[axis], k=-call.get("exclusive", 0))
    order[axis], order[-1] = order[-1], order[axis]
    rows = moves.spread(turned := moves.transpose(x, order), (1, *turned.shape))
    sums = matrices.multiply(call.program, rows, known(ones if call.get("reverse") else ones.T))
    return moves.transpose(moves.reshape(sums, turned.shape), order)


def _normalise_layer(call: Call) -> Expr:
    axes = range(len(call.shape))[call.get("axis", -1) :]
    gain, *shift = (moves.spread(call.program.settle(x), call.shape) for x in call.operands()[1:])
    return sum(shift, reductions.standardise(call.program, call[0], axes, call.get("epsilon", 1e-5)) * gain)


def _normalise_planes(call: Call) -> Expr:
    gain, shift = (moves.spread(call.program.settle(call[index]), call.shape, [1]) for index in (1, 2))
    axes = range(2, len(call.shape))
    return reductions.standardise(call.program, call[0], axes, call.get("epsilon", 1e-5)) * gain + shift


def _normalise_batch(call: Call) -> Expr:
    gain, shift, centre, variance = map(call.array, range(1, 5))
    gain = gain / np.sqrt(variance + call.get("epsilon", 1e-5))
    factors, offsets = (moves.spread(known(one), call.shape, [1]) for one in (gain, shift - centre * gain))
    return call[0] * factors + offsets


RULES: dict[str, Rule] = {
    "Conv": _convolve,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "MaxPool": lambda call: reductions.max_pool(call.program, _planar(call, call[0]), _windows(call)),
    "AveragePool": lambda call: reductions.average_pool(
        call.program, _planar(call, call[0]), _windows(call), call.get("count_include_pad", 0)
    ),
    "GlobalAveragePool": lambda call: reductions.mean(call.program, call[0], range(2, len(call.shape))),
    "ReduceMean": lambda call: reductions.mean(call.program, call[0], _axes(call)),
    "ReduceSum": lambda call: reductions.over(call.program, "add", call[0], _axes(call)),
    "ReduceMax": lambda call: reductions.over(call.program, "max", call[0], _axes(call)),
    "ReduceMin": lambda call: reductions.over(call.program, "min", call[0], _axes(call)),
    "ReduceL1": lambda call: reductions.over(call.program, "add", apply("fabs", call[0]), _axes(call)),
    "ReduceL2": _length,
    "ReduceLogSumExp": lambda call: reductions.log_sum_exp(call.program, call[0], _axes(call)),
    "LogSoftmax": lambda call: reductions.log_softmax(call.program, call[0], call.get("axis", -1)),
    "CumSum": _running_sum,
    "Softmax": _softmax,
    "LayerNormalization": _normalise_layer,
    "InstanceNormalization": _normalise_planes,
    "BatchNormalization": _normalise_batch,
}

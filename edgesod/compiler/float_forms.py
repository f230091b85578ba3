"""Equivalent forms of float operators that ONNX Runtime runs an element, or a short row, at a time.

    bilinear enlargement         a matrix on each side, of which a large plane meets only the band
    bicubic resizing             the same
    a mean over channels         a product with a row of equal weights
    a maximum over channels      of eight planes at a time, since more evict each other from the cache
    reversing the last axis      a product with a permutation matrix
    narrow layer normalisation   products with small matrices
    overlapping average pooling  a depthwise convolution with equal taps
    a Euclidean norm             the root of a sum of squares
    a convolution to one plane   several pixels at once, since outputs come in blocks of 8 or 16; or a mere factor

Each function gives the node's result, or None where the node is best as it is.
"""

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.compiler.interpolation import aligns_corners, cubic_interpolation, enlarges_bilinearly, interpolation
from edgesod.data.images import Floats
from edgesod.graph import TO_LAST, Builder, attributes_of, constant, ints, is_float, operand, shape, typed

#: Below this many elements, the further nodes cost more than they save.
MIN_ELEMENTS = 4096
#: A product with a full matrix pays while the rows that it reads are no longer than this.
MAX_ROW = 256
#: The rows of a band that are computed together.
BAND = 16
PLANES = 8
NARROW = 32
PIXELS = 8


def _mix_rows(op: Builder, matrix: Floats, x: ir.Value, result: tuple[int, ...]) -> ir.Value:
    """matrix · x in the shape `result`, where each new row comes from a few neighbours."""
    after, before = matrix.shape
    if after % BAND == 0 and before > 4 * BAND:
        bands = matrix.reshape(-1, BAND, before)
        used = bands.any(1)
        span = (before - used[:, ::-1].argmax(1) - used.argmax(1)).max()
        rows = np.minimum(used.argmax(1), before - span)[:, None] + np.arange(span)
        matrix, x = np.take_along_axis(bands, rows[:, None], 2), op("Gather", x, rows, axis=len(shape(x)) - 2)
    return op("Reshape", op("MatMul", matrix, x), ints(*result))


def _resize(node: ir.Node, op: Builder) -> ir.Value | None:
    x, before, after = operand(node, 0), shape(node.inputs[0]), shape(node.outputs[0])
    if node.attributes.get_string("mode") == "cubic":
        left, right = (cubic_interpolation(node, axis).astype(np.float32) for axis in (2, 3))
    elif enlarges_bilinearly(node) and before[3] <= MAX_ROW:
        left, right = (interpolation(before[i], after[i], aligns_corners(node)).astype(np.float32) for i in (2, 3))
    else:
        return None
    if after[3] % BAND or before[3] <= MAX_ROW // 2:
        return _mix_rows(op, left, typed(op("MatMul", x, right.T), (*before[:3], after[3])), after)
    # In three axes: with four, the runtime merges a transpose with its change of layout into a slower one.
    planes, height, width = math.prod(before[:2]), *before[2:]
    x = typed(op("Transpose", op("Reshape", x, ints(planes, height, width)), perm=[0, 2, 1]), (planes, width, height))
    x = op("Transpose", _mix_rows(op, right, x, (planes, after[3], height)), perm=[0, 2, 1])
    return _mix_rows(op, left, typed(x, (planes, height, after[3])), after)


def _reverse(node: ir.Node, op: Builder) -> ir.Value | None:
    x, bounds = operand(node, 0), [constant(value) for value in node.inputs[1:]]
    if len(bounds) < 4 or any(bound is None for bound in bounds) or (width := shape(x)[-1]) > MAX_ROW // 2:
        return None
    rank = len(shape(x))
    cuts = {axis % rank: slice(start, stop, step) for start, stop, axis, step in np.array(bounds).T.tolist()}
    if (last := cuts.pop(rank - 1, None)) is None or last.step != -1:
        return None
    for axis, cut in cuts.items():
        x = op("Gather", x, np.arange(shape(node.inputs[0])[axis])[cut], axis=axis)
    return op("MatMul", x, np.eye(width, dtype=np.float32)[:, last])


def _normalise(node: ir.Node, op: Builder) -> ir.Value | None:
    sides, gamma = shape(node.inputs[0]), constant(node.inputs[1])
    beta = constant(node.inputs[2]) if len(node.inputs) > 2 else np.zeros(1, np.float32)
    if gamma is None or beta is None or gamma.shape != sides[-1:] or (width := sides[-1]) > NARROW or len(sides) < 2:
        return None
    if node.attributes.get_int("axis", -1) % len(sides) != len(sides) - 1 or any(v.uses() for v in node.outputs[1:]):
        return None
    # Several positions share a row, so that a row fills the vector registers.
    together = math.gcd(sides[-2], NARROW // width)

    def times(x: ir.Value, matrix: np.ndarray) -> ir.Value:
        return op("MatMul", x, np.kron(np.eye(together), matrix).astype(np.float32))

    centred = times(op("Reshape", operand(node, 0), ints(-1, together * width)), np.eye(width) - 1 / width)
    variance = times(op("Mul", centred, centred), np.full((width, 1), 1 / width))
    deviation = op("Sqrt", op("Add", variance, np.float32(node.attributes.get_float("epsilon", 1e-5))))
    scaled = op("Mul", centred, times(op("Reciprocal", deviation), gamma[None]))
    rows = op("Reshape", scaled, ints(-1, sides[-2] * width))
    return op("Reshape", op("Add", rows, np.resize(beta, sides[-2] * width)), ints(*sides))


def _average(node: ir.Node, op: Builder) -> ir.Value | None:
    attributes, sides = node.attributes, shape(node.inputs[0])
    pads = tuple(attributes.get_ints("pads", [0] * 4))
    plain = set(attributes.get_ints("strides", [1])) == set(attributes.get_ints("dilations", [1])) == {1}
    if len(sides) != 4 or not plain or (any(pads) and not attributes.get_int("count_include_pad")):
        return None
    taps = attributes["kernel_shape"].as_ints()
    kernel = np.full((sides[1], 1, *taps), 1 / math.prod(taps))
    return Convolution(operand(node, 0), kernel, np.zeros(sides[1]), pads, group=sides[1]).emit(op)


def _convolve_to_plane(node: ir.Node, op: Builder) -> ir.Value | None:
    if shape(node.outputs[0])[1] != 1 or (conv := Convolution.of(node)) is None:
        return None
    if conv.kernel.size == 1 and conv.is_pointwise:
        return op("Add", op("Mul", conv.source, np.float32(conv.kernel.item())), np.float32(conv.bias.item()))
    sides = conv.output_shape
    if not conv.can_widen or (pixels := math.gcd(sides[3], PIXELS)) < 4 or math.prod(sides) < MIN_ELEMENTS // 4:
        return None
    return op("Reshape", op("Transpose", conv.widened(pixels).emit(op), perm=TO_LAST), ints(*sides))


def _over_channels(node: ir.Node, op: Builder) -> ir.Value | None:
    x, axes = operand(node, 0), constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if len(shape(x)) != 4 or axes is None or (axes % 4).tolist() != [1]:
        return None
    batch, channels, plane = *shape(x)[:2], math.prod(shape(x)[2:])
    if channels <= PLANES or plane < MIN_ELEMENTS // 4:
        return None
    if node.op_type == "ReduceMean":
        x = op("MatMul", np.full((1, channels), 1 / channels, np.float32), op("Reshape", x, ints(batch, -1, plane)))
    else:
        while channels > 1:
            together = channels if channels % PLANES else PLANES
            x, channels = op("ReduceMax", op("Reshape", x, ints(-1, together, plane)), ints(1)), channels // together
    return op("Reshape", x, ints(*shape(node.outputs[0])))


def _length(node: ir.Node, op: Builder) -> ir.Value | None:
    x = operand(node, 0)
    return op("Sqrt", op("ReduceSum", op("Mul", x, x), *node.inputs[1:], **attributes_of(node)))


FORMS: dict[str, Callable[[ir.Node, Builder], ir.Value | None]] = {
    "Resize": _resize,
    "Slice": _reverse,
    "LayerNormalization": _normalise,
    "AveragePool": _average,
    "ReduceMean": _over_channels,
    "ReduceMax": _over_channels,
    "ReduceL2": _length,
    "Conv": _convolve_to_plane,
}


def float_forms(graph: ir.Graph, op: Builder) -> None:
    for node in list(graph):
        if node.op_type not in FORMS or not is_float(node.inputs[0]) or not is_float(result := node.outputs[0]):
            continue
        large = max(math.prod(shape(value)) for value in (node.inputs[0], result)) >= MIN_ELEMENTS
        if (large or node.op_type == "Conv") and (faster := FORMS[node.op_type](node, op)) is not None:
            op.replace(result, faster)

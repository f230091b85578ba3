"""A transposed convolution as an ordinary one, which INT8 and every other pass can take.

With stride s, the output at s·j + p is Σᵣ x[j − r]·w[s·r + p]. So each place p within a stride has a small kernel of
its own. One layer gives them all as channels, and those are spread out over the plane.
"""

from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, constant, ints, name, only_consumer, operand, shape, tidy, typed


def _by_place(node: ir.Node, strides: tuple[int, ...]) -> Convolution | None:
    """With the places first among its outputs, and padded so that it begins at j = 0 and ends with the input."""
    own, stored = node.attributes, constant(node.inputs[1])
    bias = constant(node.inputs[2]) if len(node.inputs) > 2 and node.inputs[2] else np.zeros(shape(node.outputs[0])[1])
    if stored is None or bias is None or stored.dtype != np.float32:
        return None
    group, dilations = own.get_int("group", 1), own.get_ints("dilations", (1, 1))
    spans = np.multiply(dilations, np.subtract(stored.shape[2:], 1)) + 1
    (rows, columns), (down, along) = (-(-spans // strides)).tolist(), strides
    kernel = np.zeros((*stored.shape[:2], rows * down, columns * along))
    kernel[:, :, : spans[0] : dilations[0], : spans[1] : dilations[1]] = stored
    kernel = kernel.reshape(group, -1, stored.shape[1], rows, down, columns, along)[:, :, :, ::-1, :, ::-1]
    kernel = kernel.transpose(4, 6, 0, 2, 1, 3, 5).reshape(-1, len(stored) // group, rows, columns)
    pads = rows - 1, columns - 1, 0, 0
    return Convolution(operand(node, 0), kernel, np.tile(bias, down * along), pads, group=group)


def _spread(cells: ir.Value, strides: tuple[int, ...], op: Builder) -> ir.Value:
    (batch, channels, height, width), (down, along) = shape(cells), strides
    sides = batch, channels // (down * along), height * down, width * along
    if down == along:
        return typed(op("DepthToSpace", cells, blocksize=down), sides)
    parts = op("Reshape", cells, ints(batch, down, along, -1, height, width))
    return typed(op("Reshape", op("Transpose", parts, perm=[0, 3, 4, 1, 5, 2]), ints(*sides)), sides)


def _rewrite(node: ir.Node, op: Builder) -> None:
    result, strides = node.outputs[0], tuple(node.attributes.get_ints("strides", (1, 1)))
    if (conv := _by_place(node, strides)) is None:
        return
    label, cropped = name(result), np.array(node.attributes.get_ints("pads", (0, 0))[:2])
    skipped = np.minimum(cropped // strides, conv.pads[:2])
    after = np.maximum((cropped + shape(result)[2:] - 1) // strides + 1 - shape(conv.source)[2:], 0)
    conv = replace(conv, pads=tuple(np.concatenate([conv.pads[:2] - skipped, after]).tolist()))
    # A group's outputs must be neighbours, so there each place gets a layer.
    count, parts = strides[0] * strides[1] if conv.group > 1 else 1, []
    rectifier = user if (user := only_consumer(result)) and user.op_type == "Relu" else None
    for place, (kernel, bias) in enumerate(zip(np.split(conv.kernel, count), np.split(conv.bias, count), strict=True)):
        (part := replace(conv, kernel=kernel, bias=bias).emit(op)).name = f"{label}.place_{place}"
        # Next to its layer, a ReLU is rounded with it.
        parts.append(typed(op("Relu", part), shape(part), label=f"{name(part)}.rectified") if rectifier else part)
    x = _spread(parts[0] if count == 1 else op.join(parts, 1, f"{label}.places"), strides, op)
    for axis, start in enumerate((cropped - skipped * strides).tolist(), 2):
        if shape(x)[axis] != (side := shape(result)[axis]):
            x.name = f"{label}.whole_{axis}"
            x = op.cut(x, axis, slice(start, start + side))
    op.replace((rectifier or node).outputs[0], x)


def untranspose_convolutions(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type == "ConvTranspose" and len(shape(node.outputs[0])) == 4:
            _rewrite(node, op)
    tidy(model)

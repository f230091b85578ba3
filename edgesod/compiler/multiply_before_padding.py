"""Apply a linear layer before the zeros that fill up a map's windows, as in Swin.

A row of zeros times a matrix is a row of zeros, so pad(x)·W = pad(x·W). Moves that keep each row whole commute too.
"""

import math

import onnx_ir as ir

from edgesod.compiler.moves import moves_before
from edgesod.graph import Builder, constant, ints, name, only_consumer, operand, shape, tidy, typed, weights

#: The padding must be at least this share of the rows, to pay for being wider.
MIN_SAVING = 0.1


def _keeps_rows(node: ir.Node) -> bool:
    before, after = shape(node.inputs[0]), shape(node.outputs[0])
    stays = node.op_type != "Transpose" or node.attributes.get_ints("perm", [0])[-1] == len(before) - 1
    return stays and before[-1:] == after[-1:] and only_consumer(node.outputs[0]) is not None


def _adds_zero_rows(node: ir.Node) -> bool:
    if node.op_type != "Pad" or node.attributes.get_string("mode", "constant") != "constant":
        return False
    _, widths, fill, axes = [*node.inputs, None, None][:4]
    if (pads := constant(widths)) is None or axes is not None or (fill is not None and constant(fill) != 0):
        return False
    saving = 1 - math.prod(shape(node.inputs[0])) / math.prod(shape(node.outputs[0]))
    return saving >= MIN_SAVING and not pads.reshape(2, -1)[:, -1].any() and _keeps_rows(node)


def multiply_before_padding(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type != "MatMul" or (matrix := weights(node)) is None or matrix.ndim != 2:
            continue
        moves = moves_before(operand(node, 0))
        pad = operand(moves[0] if moves else node, 0).producer()
        if pad is None or not _adds_zero_rows(pad) or not all(map(_keeps_rows, moves)):
            continue
        x, width, label = operand(pad, 0), matrix.shape[1], name(node.outputs[0])
        x = typed(op("MatMul", x, node.inputs[1]), (*shape(x)[:-1], width), label=f"{label}.unpadded")
        for index, step in enumerate([pad, *moves]):
            sides = (*shape(step.outputs[0])[:-1], width)
            same = step.op_type in ("Pad", "Transpose")
            x = op.again(step, x, *step.inputs[1:]) if same else op("Reshape", x, ints(*sides))
            typed(x, sides, label=f"{label}.moved_{index}")
        op.replace(node.outputs[0], x)
    tidy(model)

"""Rewrite reductions over a whole map into forms that ONNX Runtime runs fast, also on channels-last integers.

mean over H, W          GlobalAveragePool
max over H, W           MaxPool with one window
Σ_hw x·s, s one plane   the product of s (1×HW) with x (HW×C), which never stores x·s
"""

import onnx_ir as ir

from edgesod.graph import TO_LAST, Builder, activations, constant, ints, only_consumer, operand, shape, tidy, typed


def _is_spatial(node: ir.Node) -> bool:
    axes = constant(node.inputs[1]) if len(node.inputs) > 1 else None
    return axes is not None and len(shape(node.inputs[0])) == 4 and sorted(axes % 4) == [2, 3]


def _weighted_sum(product: ir.Value, op: Builder) -> ir.Value | None:
    multiply = product.producer()
    if multiply is None or multiply.op_type != "Mul" or only_consumer(product) is None:
        return None
    batch, channels, height, width = shape(product)
    by_shape = {shape(value): value for value in activations(multiply)}
    x, weight = by_shape.get(shape(product)), by_shape.get((batch, 1, height, width))
    if x is None or weight is None or channels == 1:
        return None
    rows = op("Reshape", op("Transpose", x, perm=TO_LAST), ints(batch, height * width, channels))
    return op("MatMul", op("Reshape", weight, ints(batch, 1, height * width)), rows)


def pool_on_cpu(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type not in ("ReduceMean", "ReduceMax", "ReduceSum") or not _is_spatial(node):
            continue
        x = operand(node, 0)
        if node.op_type == "ReduceSum":
            pooled = _weighted_sum(x, op)
        elif node.op_type == "ReduceMax":
            pooled = typed(op("MaxPool", x, kernel_shape=list(shape(x)[2:])), (*shape(x)[:2], 1, 1))
        else:
            pooled = typed(op("GlobalAveragePool", x), (*shape(x)[:2], 1, 1))
        if pooled is not None:
            op.replace(node.outputs[0], op("Reshape", pooled, ints(*shape(node.outputs[0]))))
    tidy(model)

"""Compute large attention for a part of the queries at a time, so that its scores stay in the CPU's cache.

Each row of softmax(Q·Kᵀ)·V depends on its own query alone. TensorRT fuses attention itself, and gets it whole.
"""

import math

import onnx_ir as ir

from edgesod.graph import Builder, constant, only_consumer, operand, shape, tidy, typed

#: Scores of up to four times this many elements stay whole.
CHUNK_ELEMENTS, MAX_CHUNKS = 1 << 19, 64


def _steps(softmax: ir.Node) -> list[ir.Node]:
    """From the product with the keys to that with the values, if nothing else reads what lies between."""
    scores = softmax.outputs[0]
    last = only_consumer(scores)
    if softmax.attributes.get_int("axis", -1) not in (-1, len(shape(scores)) - 1):
        return []
    if last is None or last.op_type != "MatMul" or last.inputs[1] is scores:
        return []
    steps = [softmax, last]
    while steps[0].op_type != "MatMul":
        source = operand(steps[0], 0)
        if (node := source.producer()) is None or only_consumer(source) is None:
            return []
        factor = constant(node.inputs[1]) if node.op_type in ("Mul", "Div") else None
        if node.op_type != "MatMul" and (factor is None or factor.size > 1):
            return []
        steps.insert(0, node)
    return steps if min(len(shape(value)) for value in (*steps[0].inputs, *last.inputs)) >= 2 else []


def chunk_attention(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in list(model.graph):
        count = math.prod(shape(node.outputs[0])) // CHUNK_ELEMENTS if node.op_type == "Softmax" else 0
        if count < 4 or not (steps := _steps(node)):
            continue
        queries, parts = operand(steps[0], 0), []
        size = math.ceil(shape(queries)[-2] / min(count, MAX_CHUNKS))
        for start in range(0, shape(queries)[-2], size):
            part = op.cut(queries, -2, slice(start, start + size))
            for step in steps:
                *leading, _, columns = shape(step.outputs[0])
                part = typed(op.again(step, part, *step.inputs[1:]), (*leading, shape(part)[-2], columns))
            parts.append(part)
        op.replace(steps[-1].outputs[0], op.join(parts, -2))
    tidy(model)

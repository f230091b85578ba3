"""Normalise the small result of a matrix product, and not its large operands.

With one factor per row, (A / a)·(B / b)ᵀ = (A·Bᵀ) / a / bᵀ. That is attention among channels, where the rows are
whole planes. The sums before scaling can overflow FP16, so TensorRT gets the product as it was written.
"""

import math

import onnx_ir as ir

from edgesod.graph import Builder, is_float, only_consumer, operand, producer, shape, typed


def _swaps_last_two(node: ir.Node) -> bool:
    rank = len(shape(node.outputs[0]))
    return node.op_type == "Transpose" and list(node.attributes.get_ints("perm", [])) == _swap(rank)


def _swap(rank: int) -> list[int]:
    return [*range(rank - 2), rank - 1, rank - 2]


def _divisor(value: ir.Value, result: ir.Value) -> ir.Value | None:
    """The column by which the rows of `value` were divided, if `result` is the smaller one to divide."""
    node = value.producer()
    if node is None or node.op_type != "Div" or not only_consumer(value) or shape(node.inputs[0]) != shape(value):
        return None
    divisor = operand(node, 1)
    if (spread := divisor.producer()) is not None and spread.op_type == "Expand":
        divisor = operand(spread, 0)
    pays = math.prod(shape(result)) < math.prod(shape(value))
    return divisor if pays and shape(divisor) == (*shape(value)[:-1], 1) else None


def scale_after_product(graph: ir.Graph, op: Builder) -> None:
    for node in list(graph):
        result = node.outputs[0]
        if node.op_type != "MatMul" or not all(is_float(one) and len(shape(one)) > 1 for one in node.inputs):
            continue
        left, right, divisors = operand(node, 0), operand(node, 1), []
        if (rows := _divisor(left, result)) is not None:
            left, divisors = operand(producer(left), 0), [rows]
        turn = right.producer() if only_consumer(right) else None
        if turn is not None and _swaps_last_two(turn) and (columns := _divisor(operand(turn, 0), result)) is not None:
            order = _swap(len(shape(right)))
            right = typed(op("Transpose", operand(producer(operand(turn, 0)), 0), perm=order), shape(right))
            divisors.append(typed(op("Transpose", columns, perm=order), [shape(columns)[axis] for axis in order]))
        if divisors:
            product = op("MatMul", left, right)
            for divisor in divisors:
                product = op("Div", typed(product, shape(result)), divisor)
            op.replace(result, product)

"""Rough times of the CPU graph's nodes, in microseconds, from their shapes alone.

The rates were fitted to parts of the five edge networks on one Zen 5 core. Only their proportions matter.
"""

import math

import onnx_ir as ir

from edgesod.graph import MOVES, macs, operand, shape

PER_NODE = 2.0
#: MACs in a microsecond. A CPU without dot-product instructions, such as Zen 3, has the slow integers.
INTEGER, SLOW_INTEGER, FLOAT = 480_000, 146_000, 73_000
#: Elements in a microsecond: that a layer writes, and that other operators go through.
WRITTEN, PLAIN, SLOW = 3_600, 6_300, 2_600
SLOW_OPERATORS = {"Softmax", "Sigmoid", "Gelu", "Log", "Sqrt", "Pow", "LayerNormalization", "ReduceMax", "ReduceMean"}
#: Most of these fuse with a layer, cancel, or copy nothing.
FREE_OPERATORS = {"QuantizeLinear", "Transpose", "Reshape", "Squeeze", "Unsqueeze"}
#: Two threads that share a node take this part of its time, at most this long over half, and this long to meet.
SHARED, MAX_EXCESS, MEETING = 0.65, 40.0, 6.0


def time_alone(node: ir.Node, integer_rate: float) -> float:
    """On one thread."""
    before, after = (math.prod(shape(value)) for value in (node.inputs[0], node.outputs[0]))
    if node.op_type in ("Conv", "MatMul", "Gemm"):
        source = operand(node, 1).producer()
        integer = node.op_type != "MatMul" and source is not None and source.op_type == "DequantizeLinear"
        return PER_NODE + macs(node) / (integer_rate if integer else FLOAT) + after / WRITTEN
    if node.op_type in FREE_OPERATORS:
        return PER_NODE
    return PER_NODE + max(before, after) / (SLOW if node.op_type in SLOW_OPERATORS else PLAIN)


def time_shared(node: ir.Node, integer_rate: float) -> float:
    """With two threads on the node."""
    alone = time_alone(node, integer_rate)
    together = min(SHARED * alone, alone / 2 + MAX_EXCESS) + MEETING
    return alone if node.op_type in MOVES | {"Concat"} else min(alone, together)

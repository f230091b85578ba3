"""Replace a chain of reshapes and transposes by the fewest copies that have the same effect.

Attention takes a map apart into tokens and puts it together again. That often adds up to no more than a change to or
from channels-last, which is how ONNX Runtime keeps integer maps anyway, so the transposes then cancel.
"""

import numpy as np
import onnx_ir as ir

from edgesod.compiler.moves import REARRANGING, moves_before, places
from edgesod.graph import TO_FIRST, TO_LAST, Builder, ints, is_float, operand, shape, typed


def _shorter(value: ir.Value, op: Builder) -> ir.Value | None:
    chain = moves_before(value)
    if not any(node.op_type == "Transpose" for node in chain):
        return None
    source, index = operand(chain[0], 0), places(chain)
    in_order = np.arange(index.size, dtype=np.int32).reshape(shape(source))
    if np.array_equal(index.ravel(), in_order.ravel()):
        return op("Reshape", source, ints(*index.shape))
    if len(chain) == 1:
        return None
    if in_order.ndim == 4 and (before := source.producer()) is not None and before.op_type == "DequantizeLinear":
        last = in_order.transpose(TO_LAST)
        if np.array_equal(index.ravel(), last.ravel()):
            return op("Reshape", typed(op("Transpose", source, perm=TO_LAST), last.shape), ints(*index.shape))
    if index.ndim == 4 and np.array_equal((last := index.transpose(TO_LAST)).ravel(), in_order.ravel()):
        return op("Transpose", typed(op("Reshape", source, ints(*last.shape)), last.shape), perm=TO_FIRST)
    return None


def shorten_moves(graph: ir.Graph, op: Builder) -> None:
    for node in list(graph):
        if node.op_type in REARRANGING and is_float(value := node.outputs[0]):
            ends = value.is_graph_output() or any(user.op_type not in REARRANGING for user in value.consumers())
            if ends and (shorter := _shorter(value, op)) is not None:
                op.replace(value, shorter)

"""Chains of reshapes and transposes, known by where they take each element."""

import math

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import operand, shape

REARRANGING = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten"}
#: Elements. The places of a larger tensor would cost more memory than a rewrite is worth.
MAX_TRACED = 1 << 24


def moves_before(value: ir.Value) -> list[ir.Node]:
    """The chain that ends in `value`, first node first."""
    chain: list[ir.Node] = []
    while (node := value.producer()) is not None and node.op_type in REARRANGING:
        value = operand(node, 0)
        if value.shape is None or math.prod(shape(value)) > MAX_TRACED:
            break
        chain.insert(0, node)
    return chain


def places(chain: list[ir.Node]) -> NDArray[np.int32]:
    """For each element of the chain's result, its flat index in the chain's input."""
    sides = shape(chain[0].inputs[0])
    index = np.arange(math.prod(sides), dtype=np.int32).reshape(sides)
    for node in chain:
        turned = node.op_type == "Transpose"
        index = index.transpose(node.attributes.get_ints("perm")) if turned else index.reshape(shape(node.outputs[0]))
    return index

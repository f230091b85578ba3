"""Reading a float graph: which nodes are spectral math, and which layers INT8 can take."""

import math
from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import MIN_CHANNELS, activations, constant, name, only_consumer, operand, shape, weights
from edgesod.ops import fft


def spectral_nodes(graph: ir.Graph) -> set[ir.Node]:
    """FFTs, what lies between two of them, and what is computed from their results alone up to the next layer."""
    transforms = {node for node in graph if node.op_type == fft.OP_TYPE}
    feeding = set(transforms)
    for node in reversed(graph):
        if weights(node) is None and any(user in feeding for value in node.outputs for user in value.consumers()):
            feeding.add(node)
    spectral = set(transforms)
    for node in graph:
        sources = [value.producer() in spectral for value in activations(node)]
        if weights(node) is None and any(sources) and (all(sources) or node in feeding):
            spectral.add(node)
    return spectral


def is_layer(node: ir.Node) -> bool:
    """A convolution or linear layer that is large enough to gain from INT8."""
    kernel = weights(node)
    if kernel is None or node.op_type == "Gemm" or not all(constant(v) is not None for v in node.inputs[2:] if v):
        return False
    output = shape(node.outputs[0])
    if node.op_type == "MatMul":
        return kernel.ndim == 2 and min(kernel.shape) >= MIN_CHANNELS and math.prod(output[1:-1]) > 1
    if node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET" or kernel.dtype != np.float32:
        return False
    return kernel.ndim == 4 and max(output[1], shape(node.inputs[0])[1]) >= MIN_CHANNELS and math.prod(output[2:]) > 1


def layers(graph: ir.Graph) -> dict[str, ir.Node]:
    """Such layers in graph order, by their output's name."""
    return {name(node.outputs[0]): node for node in graph if is_layer(node)}


def activated(node: ir.Node) -> ir.Value:
    """The node's output after the ReLU or ReLU6 that runtimes fuse with it, if one follows."""
    after = only_consumer(node.outputs[0])
    if after is None or after.op_type not in ("Relu", "Clip"):
        return node.outputs[0]
    floor = 0 if after.op_type == "Relu" else constant(after.inputs[1])
    return after.outputs[0] if floor == 0 else node.outputs[0]


def rectified_between(value: ir.Value, integer: Collection[ir.Node]) -> tuple[ir.Node, list[ir.Node]] | None:
    """For a ReLU's output that only `integer` convolutions read: the convolution that it alone follows, and those."""
    relu = value.producer()
    if relu is None or relu.op_type != "Relu" or value.is_graph_output() or not only_consumer(operand(relu, 0)):
        return None
    writer, readers = operand(relu, 0).producer(), list(value.consumers())
    if writer is None or not all(reader in integer for reader in readers):
        return None
    return (writer, readers) if all(map(Convolution.of, (writer, *readers))) else None

"""Q/DQ for TensorRT, which wants it on the inputs of layers and chooses the precision of their outputs itself.

Everything is signed and symmetric, and biases stay in float. The skip input of a residual sum is quantized too, so
that convolution, sum and activation fuse. Scales are FP16 numbers, as the graph around them will be.

A ReLU's output would use only half of the levels. Where no padding stands in the way, the layer before it subtracts
128 steps in its bias and the layers after it add them back in theirs, which halves the step and costs nothing.
"""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, activations, only_consumer, operand, producer, shape, tidy, typed, weights
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import LEVELS, Calibration, round_convolution, round_matrix

MIN_SCALE = float(np.finfo(np.float16).smallest_normal)


@dataclass(frozen=True)
class Input:
    """What is quantized for a layer, at which scale, and the means of its channels."""

    source: ir.Value
    scale: np.float32
    means: NDArray[Any] | None

    def through_integers(self, op: Builder) -> ir.Value:
        integers = op("QuantizeLinear", self.source, self.scale, np.int8(0))
        return typed(op("DequantizeLinear", integers, self.scale, np.int8(0)), shape(self.source))


def quantized_inputs(graph: ir.Graph, in_float: Collection[str] = ()) -> list[tuple[ir.Node, int]]:
    """Each node and input index that reads through Q/DQ."""
    chosen = [node for key, node in layers(graph).items() if key not in in_float]
    inputs = [(node, 0) for node in chosen]
    layer_inputs = {node.inputs[0] for node in chosen}
    for node in chosen:
        after = only_consumer(node.outputs[0])
        if node.op_type == "Conv" and after is not None and after.op_type == "Add" and len(activations(after)) == 2:
            skip = 1 - after.inputs.index(node.outputs[0])
            if after.inputs[skip] in layer_inputs and shape(after.inputs[skip]) == shape(after.outputs[0]):
                inputs.append((after, skip))
    return inputs


def _scale(magnitude: float, levels: int) -> np.float32:
    return np.float32(np.float16(np.clip(magnitude / levels, MIN_SCALE, np.finfo(np.float16).max)))


def _set_bias(node: ir.Node, bias: NDArray[Any], op: Builder) -> None:
    node.resize_inputs(3)
    node.replace_input_with(2, op.value(bias.astype(np.float32)))


def _lower_rectified(value: ir.Value, integer: set[ir.Node], calibration: Calibration, op: Builder) -> Input | None:
    """Move a ReLU's zero to level −128, where only unpadded integer layers read it. Saturation then is the ReLU."""
    relu = value.producer()
    if relu is None or relu.op_type != "Relu" or value.is_graph_output() or not only_consumer(operand(relu, 0)):
        return None
    nodes = [operand(relu, 0).producer(), *value.consumers()]
    convs = [conv for node in nodes if (conv := Convolution.of(node)) is not None]
    if len(convs) < len(nodes) or any(any(conv.pads) for conv in convs[1:]) or not integer.issuperset(nodes[1:]):
        return None
    scale, means = _scale(calibration.range(value, symmetric=False)[1], 2 * LEVELS + 1), calibration.means(value)
    shift = (LEVELS + 1) * float(scale)
    _set_bias(producer(operand(relu, 0)), convs[0].bias - shift, op)
    for reader, conv in zip(value.consumers(), convs[1:], strict=True):
        _set_bias(reader, conv.bias + shift * conv.kernel.sum((1, 2, 3)), op)
    return Input(operand(relu, 0), scale, None if means is None else means - shift)


def _round_weights(node: ir.Node, means: NDArray[Any] | None, op: Builder) -> None:
    if (conv := Convolution.of(node)) is None:
        kernel, scales = round_matrix(np.asarray(weights(node)), MIN_SCALE, np.float16)
    else:
        conv, scales = round_convolution(conv, means, MIN_SCALE, np.float16)
        kernel = conv.kernel.astype(np.int8)
        _set_bias(node, conv.bias, op)
    restored = op("DequantizeLinear", kernel, scales, np.zeros(len(scales), np.int8), axis=0 if conv else 1)
    node.replace_input_with(1, typed(restored, kernel.shape))


def insert_tensorrt_qdq(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> None:
    """Put every layer in INT8 but those named in `in_float`."""
    op, readers = Builder(model.graph), quantized_inputs(model.graph, in_float)
    integer = {node for node, _ in readers}
    inputs: dict[ir.Value, Input] = {}
    for value in dict.fromkeys(operand(node, index) for node, index in readers):
        low, high = calibration.range(value, symmetric=True)
        plain = Input(value, _scale(max(-low, high), LEVELS), calibration.means(value))
        inputs[value] = _lower_rectified(value, integer, calibration, op) or plain
    restored = {value: one.through_integers(op) for value, one in inputs.items()}
    for node, index in readers:
        if node.op_type != "Add":
            _round_weights(node, inputs[operand(node, 0)].means, op)
        node.replace_input_with(index, restored[operand(node, index)])
    tidy(model)

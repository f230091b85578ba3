"""Q/DQ for TensorRT, which wants it on the inputs of layers and chooses the precision of their outputs itself.

Everything is signed and symmetric, and biases stay in float. The skip input of a residual sum is quantized too, so
that convolution, sum and activation fuse. Scales are FP16 numbers, as the graph around them will be.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgesod.graph import Builder, activations, only_consumer, operand, shape, tidy, typed
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import LEVELS, Calibration, round_layer

MIN_SCALE = float(np.finfo(np.float16).smallest_normal)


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


def insert_tensorrt_qdq(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> None:
    """Put every layer in INT8 but those named in `in_float`."""
    op = Builder(model.graph)
    restored: dict[ir.Value, ir.Value] = {}
    for node, index in quantized_inputs(model.graph, in_float):
        if node.op_type != "Add":
            layer = round_layer(node, calibration, MIN_SCALE, np.float16)
            zeros = np.zeros(len(layer.scales), np.int8)
            kernel = op("DequantizeLinear", layer.kernel, layer.scales, zeros, axis=layer.axis)
            node.replace_input_with(1, typed(kernel, layer.kernel.shape))
            if layer.bias is not None:
                node.resize_inputs(3)
                node.replace_input_with(2, op.value(layer.bias))
        if (value := operand(node, index)) not in restored:
            low, high = calibration.range(value, symmetric=True)
            scale = np.float32(np.float16(np.clip(max(-low, high) / LEVELS, MIN_SCALE, np.finfo(np.float16).max)))
            integers = op("QuantizeLinear", value, scale, np.int8(0))
            restored[value] = typed(op("DequantizeLinear", integers, scale, np.int8(0)), shape(value))
        node.replace_input_with(index, restored[value])
    tidy(model)

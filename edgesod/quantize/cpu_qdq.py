"""Q/DQ for ONNX Runtime, which fuses an operator into an integer kernel when its inputs and output are quantized.

Activations are unsigned, with a zero point.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgesod.graph import Builder, constant, only_consumer, operand, shape, tidy, typed
from edgesod.quantize.cpu_kernels import (
    Grid,
    append_planes,
    channel_mean,
    faster_form,
    is_channel_mean,
    spread_gate,
)
from edgesod.quantize.cpu_regions import SELECTING, integer_nodes
from edgesod.quantize.regions import activated
from edgesod.quantize.scales import Calibration, IntegerLayer, bias_of, round_layer

MIN_SCALE = 1e-9
#: The fast convolution kernels take their input channels in fours.
QUAD = 4


class _Placement:
    def __init__(self, graph: ir.Graph, calibration: Calibration, in_float: Collection[str]) -> None:
        self.op, self.calibration = Builder(graph), calibration
        self.nodes = dict.fromkeys(integer_nodes(graph, in_float))
        #: For each float value that has an integer twin: its grid, the integers, and those dequantized.
        self.twins: dict[ir.Value, tuple[Grid, ir.Value, ir.Value]] = {}

    def grid(self, value: ir.Value) -> Grid:
        after = only_consumer(value)
        if after is not None and after.op_type == "Concat" and after in self.nodes:
            value = activated(after)  # on its neighbours' grid, joining is a copy
        return Grid.over(*self.calibration.range(value, symmetric=False))

    def twin(self, value: ir.Value) -> tuple[Grid, ir.Value, ir.Value]:
        if value not in self.twins:
            if (array := constant(value)) is None:
                grid = self.grid(value)
                self.remember(value, grid, grid.quantize(self.op, value))
            else:
                grid = Grid.over(min(array.min(), 0), max(array.max(), 0))
                integers = self.op.value((np.rint(array / grid.scale) + grid.zero).clip(0, 255).astype(np.uint8))
                assert integers is not None
                self.remember(value, grid, integers)
        return self.twins[value]

    def remember(self, value: ir.Value, grid: Grid, integers: ir.Value) -> None:
        restored = typed(grid.restore(self.op, integers), shape(value))
        self.twins[value] = self.twins[restored] = grid, integers, restored

    def rounded(self, node: ir.Node, input_scale: np.float32) -> IntegerLayer:
        conv, sides = node.op_type == "Conv", shape(node.inputs[1])
        depthwise = conv and sides[1] == 1 and sides[0] == node.attributes.get_int("group", 1)
        # The bias is counted in steps of input scale times weight scale, and must fit 32 bits.
        floor = np.maximum(np.abs(bias_of(node)) / input_scale / 2**29, MIN_SCALE) if conv else MIN_SCALE
        return round_layer(node, self.calibration, floor, np.float32, paired=not depthwise)

    def weights(self, layer: IntegerLayer) -> ir.Value:
        zeros = np.zeros(len(layer.scales), np.int8)
        return self.op("DequantizeLinear", layer.kernel, layer.scales, zeros, axis=layer.axis)

    def place_convolution(self, node: ir.Node) -> None:
        grid, integers, restored = self.twin(operand(node, 0))
        layer, (batch, channels, *sides) = self.rounded(node, grid.scale), shape(restored)
        if (missing := -channels % QUAD) and node.attributes.get_int("group", 1) == 1:
            restored = grid.restore(self.op, append_planes(self.op, integers, (batch, channels, *sides), missing))
            layer = replace(layer, kernel=np.pad(layer.kernel, [(0, 0), (0, missing), (0, 0), (0, 0)]))
        assert layer.bias is not None
        steps = layer.scales * grid.scale
        bias = self.op("DequantizeLinear", np.rint(layer.bias / steps).astype(np.int32), steps, axis=0)
        node.resize_inputs(3)
        for index, value in enumerate((restored, self.weights(layer), bias)):
            node.replace_input_with(index, value)

    def place(self, node: ir.Node) -> None:
        result = node.outputs[0] if node.op_type in SELECTING else activated(node)
        uses = tuple(result.uses())
        grid, integers, restored = self.twin(operand(node, 0))
        if (fast := faster_form(node, self.op, integers, grid)) is not None:
            self.remember(result, grid, fast)
        elif is_channel_mean(node):
            own = self.grid(result)
            self.remember(result, own, own.quantize(self.op, channel_mean(self.op, restored)))
        elif node.op_type in SELECTING:
            attributes = {key: attribute.value for key, attribute in node.attributes.items()}
            self.remember(result, grid, self.op(node.op_type, integers, *node.inputs[1:], **attributes))
        elif node.op_type == "Conv":
            self.place_convolution(node)
        elif node.op_type == "MatMul":
            node.replace_input_with(1, self.weights(self.rounded(node, grid.scale)))
            node.replace_input_with(0, restored)
            return  # fuses with a float output, which suits the float code around linear layers
        else:
            for index in range(len(node.inputs)):
                grid, integers, restored = self.twin(value := operand(node, index))
                spread = spread_gate(self.op, integers, shape(value), shape(node.outputs[0]))
                node.replace_input_with(index, grid.restore(self.op, spread) if spread else restored)
        for user, index in uses:
            user.replace_input_with(index, self.twin(result)[2])


def insert_cpu_qdq(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> None:
    """Put every layer in INT8 but those named in `in_float`."""
    placement = _Placement(model.graph, calibration, in_float)
    for node in placement.nodes:
        placement.place(node)
    tidy(model)

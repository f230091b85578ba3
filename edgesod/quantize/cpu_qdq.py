"""Q/DQ for ONNX Runtime, which fuses an operator into an integer kernel when its inputs and output are quantized.

Activations are unsigned with a zero point. Once a map is integer it stays so through sums, gates, pooling, resizing
and concatenation, so that maps are not converted between layers. Only small gate values are computed in float.
"""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgesod.graph import MIN_CHANNELS, Builder, activations, only_consumer, operand, shape, tidy, typed
from edgesod.quantize.cpu_kernels import Grid, channel_mean, faster_form, is_channel_mean, spread_gate
from edgesod.quantize.regions import activated, layers, spectral_nodes
from edgesod.quantize.scales import Calibration, bias_of, round_layer

#: Fused with the DQ before and the Q after them.
ARITHMETIC = {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "LeakyRelu"}
#: Run on the integers as they are, so their output keeps their input's scale.
SELECTING = {"MaxPool", "ReduceMax", "Resize"}
#: Without VNNI, x86 adds pairs of products in 16 bits, and 2·255·64 is the most that fits. Depthwise kernels widen.
DENSE_LEVELS, DEPTHWISE_LEVELS = 64, 127
MIN_SCALE = 1e-9


def _is_map(value: ir.Value) -> bool:
    sides = shape(value)
    return len(sides) == 4 and sides[1] >= MIN_CHANNELS and sides[2] * sides[3] > 1


def _follows(node: ir.Node, integer_values: set[ir.Value]) -> bool:
    """Whether `node` has an integer kernel, and every full map that it reads is integer already."""
    inputs = activations(node)
    if node.op_type in SELECTING or is_channel_mean(node):
        inputs = inputs[:1]
        if node.attributes.get_string("mode", "") == "cubic" or any(extra.uses() for extra in node.outputs[1:]):
            return False
    elif node.op_type not in ARITHMETIC or len(inputs) != len(node.inputs):
        return False
    maps = inputs if node.op_type == "Concat" else [value for value in inputs if _is_map(value)]
    return any(map(_is_map, maps)) and all(value in integer_values for value in maps)


def integer_nodes(graph: ir.Graph, in_float: Collection[str]) -> list[ir.Node]:
    chosen = {node for key, node in layers(graph).items() if key not in in_float}
    spectral = spectral_nodes(graph)
    nodes: list[ir.Node] = []
    values: set[ir.Value] = set()
    for node in graph:
        if node in chosen or (node not in spectral and _follows(node, values)):
            nodes.append(node)
            if node.op_type != "MatMul":
                values.add(activated(node))
    return nodes


def quantized_values(graph: ir.Graph) -> set[ir.Value]:
    """Every tensor whose range some plan could ask for."""
    return {value for node in integer_nodes(graph, ()) for value in (*activations(node), activated(node))}


class _Placement:
    def __init__(self, graph: ir.Graph, calibration: Calibration, in_float: Collection[str]) -> None:
        self.op, self.calibration = Builder(graph), calibration
        self.nodes = integer_nodes(graph, in_float)
        #: For each float value that has an integer twin: its grid, the integers, and those dequantized.
        self.twins: dict[ir.Value, tuple[Grid, ir.Value, ir.Value]] = {}

    def grid(self, value: ir.Value) -> Grid:
        after = only_consumer(value)
        if after is not None and after.op_type == "Concat" and after in self.nodes:
            value = after.outputs[0]  # on its neighbours' grid, joining is a copy
        low, high = self.calibration.range(value, symmetric=False)
        scale = np.float32(max((high - low) / 255, MIN_SCALE))
        return Grid(scale, np.uint8(round(-low / scale)))

    def twin(self, value: ir.Value) -> tuple[Grid, ir.Value, ir.Value]:
        if value not in self.twins:
            grid = self.grid(value)
            self.remember(value, grid, grid.quantize(self.op, value))
        return self.twins[value]

    def remember(self, value: ir.Value, grid: Grid, integers: ir.Value) -> None:
        restored = typed(grid.restore(self.op, integers), shape(value))
        self.twins[value] = self.twins[restored] = grid, integers, restored

    def round_weights(self, node: ir.Node, input_scale: np.float32) -> None:
        conv = node.op_type == "Conv"
        sides = shape(node.inputs[1])
        depthwise = conv and sides[1] == 1 and sides[0] == node.attributes.get_int("group", 1)
        # The bias is counted in steps of input scale times weight scale, and must fit 32 bits.
        floor = np.maximum(np.abs(bias_of(node)) / input_scale / 2**29, MIN_SCALE) if conv else MIN_SCALE
        layer = round_layer(node, self.calibration, DEPTHWISE_LEVELS if depthwise else DENSE_LEVELS, floor, np.float32)
        zeros = np.zeros(len(layer.scales), np.int8)
        node.replace_input_with(1, self.op("DequantizeLinear", layer.kernel, layer.scales, zeros, axis=layer.axis))
        if layer.bias is not None:
            steps = layer.scales * input_scale
            node.resize_inputs(3)
            bias = np.rint(layer.bias / steps).astype(np.int32)
            node.replace_input_with(2, self.op("DequantizeLinear", bias, steps, axis=0))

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
        elif node.op_type in ("Conv", "MatMul"):
            self.round_weights(node, grid.scale)
            node.replace_input_with(0, restored)
            if node.op_type == "MatMul":
                return  # fuses with a float output, which suits the float code around linear layers
        else:
            for index, value in enumerate(activations(node)):
                grid, integers, restored = self.twin(value)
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

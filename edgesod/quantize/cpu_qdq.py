"""Q/DQ for ONNX Runtime, which fuses an operator into an integer kernel when its inputs and output are quantized.

Activations are unsigned, with a zero point.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, constant, ints, only_consumer, operand, producer, shape, tidy, typed
from edgesod.quantize.cpu_convolution import (
    QUAD,
    Grid,
    IntegerConvolution,
    as_bytes,
    filled,
    is_large,
    join_channels,
    layer_constants,
    least_scales,
    stack_rows,
)
from edgesod.quantize.cpu_kernels import channel_mean, faster_form, is_channel_mean, spread_gate, spreads
from edgesod.quantize.cpu_regions import SELECTING, integer_nodes, results
from edgesod.quantize.regions import activated
from edgesod.quantize.scales import Calibration, round_convolution, round_matrix


@dataclass(frozen=True)
class Twin:
    """A float value as integers, and those dequantized."""

    grid: Grid
    integers: ir.Value
    restored: ir.Value


class _Placement:
    def __init__(self, graph: ir.Graph, calibration: Calibration, in_float: Collection[str]) -> None:
        self.op, self.calibration = Builder(graph), calibration
        self.nodes = dict.fromkeys(integer_nodes(graph, in_float))
        self.twins: dict[ir.Value, Twin] = {}
        #: The measured value that each dequantized one stands for.
        self.measured: dict[ir.Value, ir.Value] = {}
        #: Joins that only 1×1 layers read. Their parts keep their own grids, and the weights make up for it.
        self.open_joins = {node.outputs[0]: list[Twin]() for node in self.nodes if self._is_open(node)}
        self.joined: dict[ir.Value, ir.Value] = {}

    def _is_open(self, node: ir.Node) -> bool:
        value = node.outputs[0]
        if node.op_type != "Concat" or node.attributes.get_int("axis") not in (1, -3) or value.is_graph_output():
            return False
        readers = [Convolution.of(user) if user in self.nodes else None for user in value.consumers()]
        return all(conv is not None and conv.is_pointwise and conv.group == 1 for conv in readers)

    def grid(self, value: ir.Value) -> Grid:
        after = only_consumer(value)
        if after in self.nodes and after.op_type == "Concat" and after.outputs[0] not in self.open_joins:
            value = activated(after)  # on its neighbours' grid, joining is a copy
        return Grid.over(*self.calibration.range(value, symmetric=False))

    def twin(self, value: ir.Value) -> Twin:
        if value not in self.twins:
            if (array := constant(value)) is None:
                grid = self.grid(value)
                self.remember(value, grid, grid.quantize(self.op, value))
            else:
                grid = Grid.over(min(array.min(), 0), max(array.max(), 0))
                self.remember(value, grid, self.op.constant(grid.round(array)))
        return self.twins[value]

    def remember(self, value: ir.Value, grid: Grid, integers: ir.Value) -> None:
        restored = typed(grid.restore(self.op, integers), shape(value))
        self.twins[value] = self.twins[restored] = Twin(grid, as_bytes(integers, shape(value)), restored)
        self.measured[restored] = value

    def rounded(self, conv: Convolution, grid: Grid, means: np.ndarray | None) -> IntegerConvolution:
        conv, scales = round_convolution(
            conv, means, least_scales(conv.bias, grid), np.float32, paired=not conv.is_depthwise
        )
        return IntegerConvolution(conv, grid, scales)

    def over_join(self, conv: Convolution, means: np.ndarray | None) -> IntegerConvolution:
        """Read every part as if it lay on the coarsest part's grid, where its value is gain · that + offset."""
        join, parts = conv.source, self.open_joins[conv.source]
        widths = [shape(part.integers)[1] for part in parts]
        grid = max((part.grid for part in parts), key=lambda one: float(one.scale))
        gains = np.repeat([float(part.grid.scale) / float(grid.scale) for part in parts], widths)
        offsets = np.repeat([part.grid.scale * (int(grid.zero) - int(part.grid.zero)) for part in parts], widths)
        conv = replace(
            conv, kernel=conv.kernel * gains[:, None, None], bias=conv.bias + conv.kernel[..., 0, 0] @ offsets
        )
        layer = self.rounded(conv, grid, None if means is None else (means - offsets) / gains)

        sides, maps = (shape(join)[0], max(widths), *shape(join)[2:]), [part.integers for part in parts]
        if (
            sides[1] % QUAD
            or not is_large(sides)
            or not all(shape(x) == sides or spreads(shape(x), sides) for x in maps)
        ):
            if join not in self.joined:
                self.joined[join] = join_channels(self.op, maps)
            return layer.reading(self.joined[join])
        if join not in self.joined:
            self.joined[join] = stack_rows(self.op, [spread_gate(self.op, x, grid, sides) for x in maps])
        kernels = np.split(layer.conv.kernel, np.cumsum(widths)[:-1], 1)
        tall = np.concatenate([filled(one, sides[1]) for one in kernels], 2)
        return replace(layer, conv=replace(layer.conv, source=self.joined[join], kernel=tall, strides=(len(parts), 1)))

    def convolution(self, conv: Convolution) -> IntegerConvolution:
        means = self.calibration.means(self.measured.get(conv.source, conv.source))
        if conv.source in self.open_joins:
            return self.over_join(conv, means)
        twin = self.twin(conv.source)
        return self.rounded(replace(conv, source=twin.integers), twin.grid, means)

    def arithmetic(self, node: ir.Node, grid: Grid) -> ir.Value:
        """The node's own result on `grid`, before any activation."""
        if (conv := Convolution.of(node)) is not None:
            return self.convolution(conv).emit(self.op, grid)
        twins = [self.twin(operand(node, index)) for index in range(1 if is_channel_mean(node) else len(node.inputs))]
        if is_channel_mean(node):
            return channel_mean(self.op, twins[0].integers, twins[0].grid, grid)
        operands = []
        for twin in twins:
            spread = twin.integers
            if node.op_type in ("Add", "Mul"):
                spread = spread_gate(self.op, spread, twin.grid, shape(node.outputs[0]))
            operands.append(twin.restored if spread is twin.integers else twin.grid.restore(self.op, spread))
        return grid.quantize(self.op, self.op.again(node, *operands))

    def activate(self, activation: ir.Node, integers: ir.Value, grid: Grid) -> ir.Value:
        """A grid that was chosen for the activation's own range does its work already."""
        ceiling = constant(activation.inputs[2]) if len(activation.inputs) > 2 else None
        top = np.array(255, np.uint8) if ceiling is None else grid.round(ceiling)
        return self.op("Clip", integers, grid.zero, top) if grid.zero or top < 255 else integers

    def place_linear(self, node: ir.Node) -> None:
        """As a Gemm with its bias and a float result. The runtime would make a float Gemm of a MatMul and its sum."""
        op, twin, matrix = self.op, self.twin(operand(node, 0)), np.asarray(constant(node.inputs[1]))
        result, bias = node.outputs[0], np.zeros(matrix.shape[1], np.float32)
        if (after := only_consumer(result)) is not None and after.op_type == "Add":
            addend = constant(after.inputs[1 - after.inputs.index(result)])
            if addend is not None and addend.shape == bias.shape:
                result, bias = after.outputs[0], addend
        kernel, scales = round_matrix(matrix, least_scales(bias, twin.grid), np.float32, paired=True)
        rows = twin.grid.restore(op, op("Reshape", twin.integers, ints(-1, len(matrix))))
        product = op("Gemm", rows, *layer_constants(op, kernel, 1, scales, bias, twin.grid))
        op.replace(result, op("Reshape", product, ints(*shape(result))))

    def integers(self, node: ir.Node) -> list[tuple[ir.Value, Grid, ir.Value]]:
        """Each float value that the node's integer form stands for, with that form's grid and result."""
        if node.op_type in SELECTING | {"AveragePool"}:
            first = self.twin(operand(node, 0))
            if (faster := faster_form(node, self.op, first.integers, first.grid)) is not None:
                return [(node.outputs[0], first.grid, faster)]
            if node.op_type in SELECTING:
                attributes = {key: attribute.value for key, attribute in node.attributes.items()}
                same = self.op.node(
                    node.op_type, [first.integers, *node.inputs[1:]], attributes, "", len(results(node))
                )
                return [(old, first.grid, new) for old, new in zip(results(node), same.outputs, strict=True)]
        integers = self.arithmetic(node, grid := self.grid(result := activated(node)))
        return [
            (result, grid, integers if result is node.outputs[0] else self.activate(producer(result), integers, grid))
        ]

    def place(self, node: ir.Node) -> None:
        if node.outputs[0] in self.open_joins:
            self.open_joins[node.outputs[0]] += [self.twin(operand(node, index)) for index in range(len(node.inputs))]
        elif node.op_type == "MatMul":
            self.place_linear(node)
        else:
            for result, grid, integers in self.integers(node):
                self.remember(result, grid, integers)
                if result.is_graph_output():
                    self.op.replace(result, self.twins[result].restored)
                result.replace_all_uses_with(self.twins[result].restored)


def insert_cpu_qdq(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> None:
    """Put every layer in INT8 but those named in `in_float`."""
    placement = _Placement(model.graph, calibration, in_float)
    for node in placement.nodes:
        placement.place(node)
    tidy(model)

"""Q/DQ for ONNX Runtime, which fuses an operator into an integer kernel when its inputs and output are quantized.

Activations are unsigned, with a zero point.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, attributes_of, constant, ints, only_consumer, operand, producer, shape, tidy, typed
from edgesod.quantize.cpu_convolution import Grid, IntegerConvolution, as_bytes, layer_constants, least_scales
from edgesod.quantize.cpu_joins import OpenJoin, is_open
from edgesod.quantize.cpu_kernels import channel_mean, faster_form, is_channel_mean, is_plain_average, spread_gate
from edgesod.quantize.cpu_regions import SELECTING, integer_nodes, results
from edgesod.quantize.cpu_stem import is_stem, stem
from edgesod.quantize.regions import activated
from edgesod.quantize.scales import Calibration, round_matrix


@dataclass(frozen=True)
class Twin:
    """A float value as integers, and those dequantized."""

    grid: Grid
    integers: ir.Value
    restored: ir.Value


class _Placement:
    def __init__(self, graph: ir.Graph, calibration: Calibration, nodes: list[ir.Node], plain: bool) -> None:
        self.op, self.calibration, self.plain, self.nodes = Builder(graph), calibration, plain, dict.fromkeys(nodes)
        self.twins: dict[ir.Value, Twin] = {}
        #: The measured value that each dequantized one stands for.
        self.measured: dict[ir.Value, ir.Value] = {}
        self.open = {node for node in self.nodes if is_open(node, self.nodes)}
        self.joins: dict[ir.Value, OpenJoin] = {}

    def grid(self, value: ir.Value) -> Grid:
        after = only_consumer(value)
        if after in self.nodes and after.op_type == "Concat" and after not in self.open:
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

    def means(self, value: ir.Value) -> NDArray[Any] | None:
        return self.calibration.means(self.measured.get(value, value))

    def layer(self, conv: Convolution) -> IntegerConvolution:
        if conv.source in self.joins:
            return self.joins[conv.source].read_by(conv, self.means(conv.source))
        twin = self.twin(conv.source)
        return IntegerConvolution.rounded(replace(conv, source=twin.integers), twin.grid, self.means(conv.source))

    def convolution(self, conv: Convolution, grid: Grid) -> ir.Value:
        if self.plain:
            return self.layer(conv).as_it_is(self.op, grid)
        if is_stem(conv) and conv.source not in self.joins:
            twin = self.twin(conv.source)
            return stem(self.op, replace(conv, source=twin.integers), twin.grid, self.means(conv.source), grid)
        return self.layer(conv).emit(self.op, grid)

    def arithmetic(self, node: ir.Node, grid: Grid) -> ir.Value:
        """The node's own result on `grid`, before any activation."""
        if (conv := Convolution.of(node)) is not None:
            return self.convolution(conv, grid)
        twins = [self.twin(operand(node, index)) for index in range(1 if is_channel_mean(node) else len(node.inputs))]
        if is_channel_mean(node) and self.plain:
            return grid.quantize(self.op, self.op.again(node, twins[0].restored, *node.inputs[1:]))
        if is_channel_mean(node):
            return channel_mean(self.op, twins[0].integers, twins[0].grid, grid)
        operands = []
        for twin in twins:
            spread = twin.integers
            if node.op_type in ("Add", "Mul") and not self.plain:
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
            if self.plain and (node.attributes.get_string("mode", "") == "linear" or is_plain_average(node)):
                mixed = self.op.again(node, first.restored, *node.inputs[1:])
                return [(node.outputs[0], first.grid, first.grid.quantize(self.op, mixed))]
            if not self.plain and (faster := faster_form(node, self.op, first.integers, first.grid)) is not None:
                return [(node.outputs[0], first.grid, faster)]
            if node.op_type in SELECTING:
                inputs, count = [first.integers, *node.inputs[1:]], len(results(node))
                same = self.op.node(node.op_type, inputs, attributes_of(node), outputs=count)
                return [(old, first.grid, new) for old, new in zip(results(node), same.outputs, strict=True)]
        integers = self.arithmetic(node, grid := self.grid(result := activated(node)))
        if result is not node.outputs[0]:
            integers = self.activate(producer(result), integers, grid)
        return [(result, grid, integers)]

    def place(self, node: ir.Node) -> None:
        if node in self.open:
            parts = [self.twin(operand(node, index)) for index in range(len(node.inputs))]
            self.joins[node.outputs[0]] = OpenJoin(
                self.op, [one.integers for one in parts], [one.grid for one in parts], self.plain
            )
        elif node.op_type == "MatMul":
            self.place_linear(node)
        else:
            for result, grid, integers in self.integers(node):
                self.remember(result, grid, integers)
                if result.is_graph_output():
                    self.op.replace(result, self.twins[result].restored)
                result.replace_all_uses_with(self.twins[result].restored)


def insert_cpu_qdq(
    model: ir.Model,
    calibration: Calibration,
    in_float: Collection[str] = (),
    plain: bool = False,
    unrounded: Collection[ir.Node] = (),
) -> None:
    """Put every layer in INT8 but those named in `in_float`.

    A `plain` graph has each operator as itself, and not in a form that suits ONNX Runtime's kernels. Its `unrounded`
    convolutions give floats.
    """
    placement = _Placement(model.graph, calibration, integer_nodes(model.graph, in_float, unrounded), plain)
    for node in placement.nodes:
        if node in unrounded:
            placement.op.replace(node.outputs[0], placement.layer(Convolution.required(node)).unrounded(placement.op))
        else:
            placement.place(node)
    tidy(model)

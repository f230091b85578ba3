"""Equivalent forms of integer operators whose own ONNX Runtime kernels are slow.

    average pooling         a depthwise convolution with equal taps
    bilinear doubling       each pixel repeated, then a depthwise [1 2 1]/4 filter along both axes
    an odd channel count    filled up with planes that have no weight
    mean over channels      a 1×1 convolution with equal taps
    a gate per channel      repeated along a row first, so that the kernel is called per row and not per pixel

The runtime keeps integer maps channels-last. The transposes written here cancel against its own.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import doubles_bilinearly
from edgesod.graph import Builder, constant, ints, shape

TO_LAST, TO_FIRST = [0, 2, 3, 1], [0, 3, 1, 2]


@dataclass(frozen=True)
class Grid:
    """The integer q stands for scale · (q − zero)."""

    scale: np.float32
    zero: np.uint8

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        scale = np.float32(max((high - low) / 255, 1e-9))
        return cls(scale, np.uint8(round(-low / scale)))

    def quantize(self, op: Builder, x: ir.Value) -> ir.Value:
        return op("QuantizeLinear", x, self.scale, self.zero)

    def restore(self, op: Builder, integers: ir.Value) -> ir.Value:
        return op("DequantizeLinear", integers, self.scale, self.zero)


def _weights(op: Builder, taps: NDArray[Any], divisor: float) -> ir.Value:
    return op("DequantizeLinear", taps.astype(np.int8), np.float32(1 / divisor), np.int8(0))


def _smooth(op: Builder, x: ir.Value, grid: Grid, channels: int, taps: NDArray[Any], **attributes: Any) -> ir.Value:
    weights = _weights(op, np.tile(taps, (channels, 1, 1, 1)), taps.sum())
    return grid.quantize(op, op("Conv", grid.restore(op, x), weights, group=channels, **attributes))


def faster_form(node: ir.Node, op: Builder, x: ir.Value, grid: Grid) -> ir.Value | None:
    """The node's result on the grid of its integer input `x`, or None if its own kernel is the best there is."""
    attributes, before = node.attributes, shape(node.inputs[0])
    if (
        node.op_type == "AveragePool"
        and not any(attributes.get_ints("pads", []))
        and not attributes.get_int("ceil_mode")
    ):
        taps = np.ones(attributes["kernel_shape"].as_ints())
        return _smooth(op, x, grid, before[1], taps, strides=attributes.get_ints("strides", [1, 1]))
    if doubles_bilinearly(node):
        x = op("Transpose", x, perm=TO_LAST)
        for axis in (2, 1):
            side = before[axis + 1]
            x = op("Gather", x, (np.arange(-1, 2 * side + 1) // 2).clip(0, side - 1), axis=axis)
        return _smooth(op, op("Transpose", x, perm=TO_FIRST), grid, before[1], np.outer([1, 2, 1], [1, 2, 1]))
    return None


def is_channel_mean(node: ir.Node) -> bool:
    axes = constant(node.inputs[1]) if node.op_type == "ReduceMean" and len(node.inputs) > 1 else None
    return axes is not None and axes.tolist() == [1] and len(shape(node.outputs[0])) == 4


def channel_mean(op: Builder, x: ir.Value) -> ir.Value:
    channels = shape(x)[1]
    return op("Conv", x, _weights(op, np.ones((1, channels, 1, 1)), channels))


def append_planes(op: Builder, x: ir.Value, sides: tuple[int, ...], count: int) -> ir.Value:
    return op("Concat", x, op("Expand", np.uint8(0), ints(sides[0], count, *sides[2:])), axis=1)


def spread_gate(op: Builder, gate: ir.Value, own: tuple[int, ...], result: tuple[int, ...]) -> ir.Value | None:
    """An N×C×1×1 operand as N×C×1×W, where the map is large enough for that to pay."""
    if own != (*result[:2], 1, 1) or math.prod(result[2:]) < 256:
        return None
    row = op("Expand", op("Reshape", gate, ints(own[0], 1, 1, own[1])), ints(own[0], 1, result[3], own[1]))
    return op("Transpose", row, perm=TO_FIRST)

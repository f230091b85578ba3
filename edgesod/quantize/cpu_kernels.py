"""Equivalent forms of integer operators whose own ONNX Runtime kernels are slow.

average pooling         a depthwise convolution with equal taps
bilinear doubling       each pixel repeated, then a depthwise [1 2 1]/4 filter along both axes
a larger whole factor   along each axis in turn: each pixel's copies as channels, each copy with three taps
enlarging few channels  the columns in that way, and the rows by a dense kernel whose outputs are a pixel's copies
depth to space          each cell's rows moved whole
mean over channels      a 1×1 convolution with equal taps
a gate per channel      repeated along a row first, so that the kernel is called per row and not per pixel
a gate per pixel        copied to every channel first, by a convolution, so that the kernel is called once
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.compiler.interpolation import interpolation, whole_factors
from edgesod.graph import Builder, constant, ints, shape
from edgesod.quantize.cpu_convolution import QUAD, Grid, IntegerConvolution, channels_last, is_large, read_as
from edgesod.quantize.scales import LEVELS

#: With more channels, a gate per pixel is quick enough as it is.
MAX_SPREAD = 64
#: Up to this many channels, a dense kernel enlarges rows more quickly than copies and a depthwise one.
NARROW = 32


def _filter(
    op: Builder, x: ir.Value, grid: Grid, result: Grid, kernel: NDArray[Any], divisor: float, **geometry: Any
) -> ir.Value:
    conv = Convolution(x, kernel, np.zeros(len(kernel)), group=shape(x)[1] // kernel.shape[1], **geometry)
    return IntegerConvolution(conv, grid, np.array(1 / divisor, np.float32)).emit(op, result)


def _smooth(op: Builder, x: ir.Value, grid: Grid, taps: NDArray[Any], **geometry: Any) -> ir.Value:
    return _filter(op, x, grid, grid, np.tile(taps, (shape(x)[1], 1, 1, 1)), taps.sum(), **geometry)


def _double(op: Builder, x: ir.Value, grid: Grid) -> ir.Value:
    (batch, channels, *sides), last = shape(x), channels_last(op, x)
    for axis in (1, 0):
        last = op("Gather", last, (np.arange(-1, 2 * sides[axis] + 1) // 2).clip(0, sides[axis] - 1), axis=axis + 1)
    repeated = read_as(op, last, (batch, channels, *(2 * side + 2 for side in sides)))
    return _smooth(op, repeated, grid, np.outer([1, 2, 1], [1, 2, 1]))


def _taps(factor: int) -> NDArray[Any]:
    """For each of a pixel's copies, the weights of that pixel and its two neighbours. They add up to 2 · `factor`."""
    return np.rint(2 * factor * interpolation(3, 3 * factor)[factor : 2 * factor])


def _stretch(op: Builder, x: ir.Value, grid: Grid, axis: int, factor: int) -> ir.Value:
    """Enlarge along one axis. All that follows that axis in memory counts as channels."""
    sides = list(shape(x))
    batch, channels, height, width = sides
    rows, run = (height, channels) if axis == 3 else (1, width * channels)
    side, sides[axis] = sides[axis], factor * sides[axis]
    copies = op("Gather", channels_last(op, x), np.arange(-1, side + 1).clip(0, side - 1).repeat(factor), axis=axis - 1)
    taps = _taps(factor).repeat(run, 0)
    mixed = _filter(
        op, read_as(op, copies, (batch, factor * run, rows, side + 2)), grid, grid, taps[:, None, None], 2 * factor
    )
    return read_as(op, channels_last(op, mixed), sides)


def _widen(op: Builder, x: ir.Value, grid: Grid, factor: int) -> ir.Value:
    """Enlarge the rows of a map that has its first and last column twice."""
    batch, channels, height, width = shape(x)
    kernel = np.einsum("pt,oi->poit", _taps(factor), np.eye(channels)).reshape(-1, channels, 1, 3)
    mixed = _filter(op, x, grid, grid, kernel, 2 * factor)
    return read_as(op, channels_last(op, mixed), (batch, channels, height, factor * (width - 2)))


def _enlarge(op: Builder, x: ir.Value, grid: Grid, factors: tuple[int, int]) -> ir.Value:
    *sides, width = shape(x)
    if sides[1] <= NARROW and sides[1] % QUAD == 0 and is_large((*sides, width * math.prod(factors))):
        edged = op("Gather", channels_last(op, x), np.arange(-1, width + 1).clip(0, width - 1), axis=2)
        return _widen(op, _stretch(op, read_as(op, edged, (*sides, width + 2)), grid, 2, factors[0]), grid, factors[1])
    if factors == (2, 2):
        return _double(op, x, grid)
    return _stretch(op, _stretch(op, x, grid, 3, factors[1]), grid, 2, factors[0])


def is_plain_average(node: ir.Node) -> bool:
    padded = any(node.attributes.get_ints("pads", [])) or node.attributes.get_int("ceil_mode")
    return node.op_type == "AveragePool" and not padded


def faster_form(node: ir.Node, op: Builder, x: ir.Value, grid: Grid) -> ir.Value | None:
    """The node's result on the grid of its integer input `x`, or None if its own kernel is the best there is."""
    attributes = node.attributes
    if is_plain_average(node):
        taps = np.ones(attributes["kernel_shape"].as_ints())
        return _smooth(op, x, grid, taps, strides=tuple(attributes.get_ints("strides", [1, 1])))
    if node.op_type == "DepthToSpace" and attributes.get_string("mode", "DCR") == "DCR":
        batch, _, height, width = shape(x)
        cells = op("Reshape", channels_last(op, x), ints(batch * height, width, attributes["blocksize"].as_int(), -1))
        return read_as(op, op("Transpose", cells, perm=[0, 2, 1, 3]), shape(node.outputs[0]))
    if (factors := whole_factors(node)) is None or 2 * max(factors) > LEVELS:
        return None
    return _enlarge(op, x, grid, factors)


def is_channel_mean(node: ir.Node) -> bool:
    axes = constant(node.inputs[1]) if node.op_type == "ReduceMean" and len(node.inputs) > 1 else None
    return axes is not None and axes.tolist() == [1] and len(shape(node.outputs[0])) == 4


def channel_mean(op: Builder, x: ir.Value, grid: Grid, result: Grid) -> ir.Value:
    channels = shape(x)[1]
    return _filter(op, x, grid, result, np.ones((1, channels, 1, 1)), channels)


def spreads(own: tuple[int, ...], result: tuple[int, ...]) -> bool:
    """Whether `own` is the shape of a plane that is worth copying to every channel of `result`."""
    fits = len(result) == 4 and own == (result[0], 1, *result[2:]) and result[3] % QUAD == 0
    return fits and is_large(result) and 1 < result[1] <= MAX_SPREAD


def spread_gate(op: Builder, gate: ir.Value, grid: Grid, result: tuple[int, ...]) -> ir.Value:
    """An operand of a sum or product, in the shape that the kernel broadcasts to `result` most quickly."""
    if spreads(own := shape(gate), result):
        quads = read_as(op, gate, (own[0], QUAD, own[2], own[3] // QUAD))
        copies = _filter(op, quads, grid, grid, np.eye(QUAD).repeat(result[1], 0)[..., None, None], 1)
        return read_as(op, channels_last(op, copies), result)
    if own != (*result[:2], 1, 1) or math.prod(result[2:]) < 256:
        return gate
    row = op("Expand", op("Reshape", gate, ints(own[0], 1, 1, own[1])), ints(own[0], 1, result[3], own[1]))
    return read_as(op, row, (*own[:3], result[3]))

"""An integer convolution, and the shapes in which ONNX Runtime's kernel is quickest.

The kernel reads input channels in fours and writes at least 16 outputs at once, and it keeps maps channels-last. In
that layout, neighbouring pixels and their channels are one run of bytes, so these forms need no shuffling:

    few outputs       several neighbouring pixels at once, as the outputs of a wider kernel with that stride
    odd channels      filled up with planes that have no weight

The transposes written here cancel against the runtime's own.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import TO_FIRST, TO_LAST, Builder, ints, shape, typed
from edgesod.quantize.scales import round_convolution

QUAD, BLOCK = 4, 16
#: On a smaller map, the further nodes cost more than a better shape saves.
MIN_PIXELS = 1024


@dataclass(frozen=True)
class Grid:
    """The integer q stands for scale · (q − zero)."""

    scale: np.float32
    zero: np.uint8

    @classmethod
    def over(cls, low: float, high: float) -> "Grid":
        scale = np.float32(max((high - low) / 255, 1e-9))
        return cls(scale, np.uint8(round(-low / scale)))

    def round(self, x: Any) -> NDArray[np.uint8]:
        return np.asarray((np.rint(x / self.scale) + self.zero).clip(0, 255), np.uint8)

    def quantize(self, op: Builder, x: ir.Value) -> ir.Value:
        return op("QuantizeLinear", x, self.scale, self.zero)

    def restore(self, op: Builder, integers: ir.Value) -> ir.Value:
        return op("DequantizeLinear", integers, self.scale, self.zero)


def least_scales(bias: NDArray[Any], grid: Grid) -> NDArray[Any]:
    """For a layer's weights. Its bias is counted in steps of the input's scale times theirs, and must fit 32 bits."""
    return np.asarray(np.maximum(np.abs(bias) / grid.scale / 2**29, 1e-9))


def layer_constants(
    op: Builder, kernel: NDArray[Any], axis: int, scales: NDArray[np.float32], bias: NDArray[Any], grid: Grid
) -> list[ir.Value]:
    """The dequantized weights, with their outputs along `axis`, and any bias of a layer whose input is on `grid`."""
    weights = op("DequantizeLinear", kernel.astype(np.int8), scales, np.zeros_like(scales, np.int8), axis=axis)
    if not bias.any():
        return [weights]
    steps = scales * grid.scale
    return [weights, op("DequantizeLinear", np.rint(bias / steps).astype(np.int32), steps, axis=0)]


def as_bytes(value: ir.Value, sides: Sequence[int]) -> ir.Value:
    return typed(value, sides, ir.DataType.UINT8)


def channels_last(op: Builder, x: ir.Value) -> ir.Value:
    return op("Transpose", x, perm=TO_LAST)


def read_as(op: Builder, last: ir.Value, sides: Sequence[int]) -> ir.Value:
    """The N×C×H×W map of these `sides` whose channels-last bytes are those of `last`."""
    return as_bytes(op("Transpose", op("Reshape", last, ints(*(sides[i] for i in TO_LAST))), perm=TO_FIRST), sides)


def filled(kernel: NDArray[Any], channels: int) -> NDArray[Any]:
    return np.pad(kernel, [(0, 0), (0, channels - kernel.shape[1]), (0, 0), (0, 0)])


def is_large(sides: Sequence[int]) -> bool:
    return math.prod(sides[2:]) >= MIN_PIXELS


@dataclass(frozen=True)
class IntegerConvolution:
    #: On integers that lie on `grid`. Its kernel holds whole numbers, and its bias is in real units.
    conv: Convolution
    grid: Grid
    #: The kernel's, one for all or one per output.
    scales: NDArray[np.float32]

    @classmethod
    def rounded(cls, conv: Convolution, grid: Grid, means: NDArray[Any] | None) -> "IntegerConvolution":
        floor = least_scales(conv.bias, grid)
        conv, scales = round_convolution(conv, means, floor, np.float32, paired=not conv.is_depthwise)
        return cls(conv, grid, scales)

    def reading(self, source: ir.Value) -> "IntegerConvolution":
        """On a source with further channels, which get no weight."""
        return replace(self, conv=replace(self.conv, source=source, kernel=filled(self.conv.kernel, shape(source)[1])))

    def _in_quads(self, op: Builder) -> "IntegerConvolution":
        batch, channels, *sides = shape(self.conv.source)
        if not (missing := -channels % QUAD) or self.conv.group > 1:
            return self
        planes = op("Concat", self.conv.source, op("Expand", np.uint8(0), ints(batch, missing, *sides)), axis=1)
        return self.reading(as_bytes(planes, (batch, channels + missing, *sides)))

    def _pixels_at_once(self) -> int:
        conv, sides = self.conv, self.conv.output_shape
        if not conv.can_widen or not is_large(sides):
            return 1
        if sides[1] == BLOCK:  # half of the registers would idle
            return math.gcd(sides[3], 2 if conv.taps[1] >= 3 else 1)
        return math.gcd(sides[3], BLOCK // sides[1]) if BLOCK % sides[1] == 0 else 1

    def unrounded(self, op: Builder) -> ir.Value:
        conv = self.conv
        constants = layer_constants(op, conv.kernel, 0, self.scales, conv.bias, self.grid)
        return op("Conv", self.grid.restore(op, conv.source), *constants, **conv.attributes)

    def as_it_is(self, op: Builder, result: Grid) -> ir.Value:
        return as_bytes(result.quantize(op, self.unrounded(op)), self.conv.output_shape)

    def emit(self, op: Builder, result: Grid) -> ir.Value:
        """The output, as integers on the grid `result`."""
        whole = self._in_quads(op)
        if (pixels := whole._pixels_at_once()) == 1:
            return whole.as_it_is(op, result)
        scales = np.tile(self.scales, pixels) if self.scales.ndim else self.scales
        wide = IntegerConvolution(whole.conv.widened(pixels), self.grid, scales)
        return read_as(op, channels_last(op, wide.as_it_is(op, result)), self.conv.output_shape)

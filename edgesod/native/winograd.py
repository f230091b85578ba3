"""An integer convolution with fewer multiplications, by Winograd's minimal filters. The sums stay exact.

Along an axis with t taps, n outputs are A·((G·taps) ⊙ (B·inputs)): n + t − 1 products in place of n·t. G is scaled to
whole numbers, so the factors fit 16 bits. Without VNNI, x86 multiplies those nearly as quickly as bytes.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native.expressions import SHORT, WORD, Expr, Load, apply, fold
from edgesod.native.program import CHANNELS, Program, allocate
from edgesod.native.windows import Windows, in_words, kernel_for

#: With fewer channels, the transforms cost more than the products that they save: for the best filter, and for all.
MIN_CHANNELS, MANY_CHANNELS = 16, 64
#: On a smaller map, reading the larger weights costs more.
MIN_PIXELS = 256
Transform = Callable[..., list[Expr]]


def _six_inputs(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, near_even, near_odd = e - c * 4, d - b * 4, e - c, d - b
    middle = [even + odd, even - odd, near_even + near_odd * 2, near_even - near_odd * 2]
    return [(a - c) * 4 + near_even, *middle, f - d - near_odd * 4]


def _four_outputs(a: Expr, b: Expr, c: Expr, d: Expr, e: Expr, f: Expr) -> list[Expr]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, d - e
    return [a + even + far_even, odd + far_odd * 2, even + far_even * 4, odd + far_odd * 8 + f]


@dataclass(frozen=True)
class Filter:
    outputs: int
    #: G times `gain`, then B and A.
    taps: Sequence[Sequence[int]]
    gain: int
    before: Transform
    after: Transform


def _six_taps(count: int) -> list[list[int]]:
    """The taps as a polynomial at 0, ±1, ±2 and infinity."""
    rows = [[factor * point**power for power in range(count)] for point, factor in _POINTS]
    return [*rows, [0] * (count - 1) + [24]]


_POINTS = ((0, 6), (1, -4), (-1, -4), (2, 1), (-2, 1))
FOUR = Filter(4, _six_taps(3), 24, _six_inputs, _four_outputs)
FIVE_TAPS = Filter(
    2, _six_taps(5), 24, _six_inputs, lambda a, b, c, d, e, f: [a + b + c + d + e, (d - e) * 2 + b - c + f]
)
TWO = Filter(
    2,
    [[2, 0, 0], [1, 1, 1], [1, -1, 1], [0, 0, 2]],
    2,
    lambda a, b, c, d: [a - c, b + c, c - b, b - d],
    lambda a, b, c, d: [a + b + c, b - c - d],
)


@dataclass(frozen=True)
class Tiling:
    """A filter along one axis. A tile's rows lie `step` apart, from one of the `starts`."""

    axis: int
    filter: Filter
    starts: NDArray[Any]
    step: int

    def part(self, x: Load, index: int) -> Load:
        return x.at(self.axis, self.starts + index * self.step)


def _tiling(windows: Windows, axis: int, own: Filter) -> Tiling | None:
    """None if the filter does not fit, or if its last tiles overlap so much that it saves little."""
    side, taps, step = windows.shape[axis], windows.taps[axis - 2], windows.dilations[axis - 2]
    if taps != len(own.taps[0]) or windows.strides[axis - 2] > 1 or side // step < own.outputs:
        return None
    runs = [np.arange(first, side, step) for first in range(step)]
    starts = [run[min(at, len(run) - own.outputs)] for run in runs for at in range(0, len(run), own.outputs)]
    return Tiling(axis, own, np.sort(starts), step) if len(starts) * len(own.taps) < 0.72 * taps * side else None


def choose(kernel: NDArray[Any], offsets: NDArray[Any], windows: Windows) -> list[Tiling]:
    """The tilings that pay. Sums may wrap around on the way, but the last must fit 32 bits."""
    channels, largest = min(kernel.shape[:2]), (255 * np.abs(kernel, dtype=int).sum((1, 2, 3)) + np.abs(offsets)).max()
    if windows.group > 1 or channels < MIN_CHANNELS or math.prod(windows.shape) < MIN_PIXELS * len(kernel):
        return []
    filters = [(2, FOUR), (2, FIVE_TAPS), (3, TWO)] if channels >= MANY_CHANNELS else [(2, FOUR)]
    tilings = [tiling for axis, own in filters if (tiling := _tiling(windows, axis, own))]
    while tilings and largest * gain(tilings) >= 2**31:
        tilings.pop()
    return tilings


def gain(tilings: Sequence[Tiling]) -> int:
    return math.prod(one.filter.gain for one in tilings)


def _across(parts: Sequence[Expr], sides: Sequence[int], transforms: Sequence[Transform]) -> list[Expr]:
    """A grid of expressions, in order, with a transform along each of its axes."""
    grid = np.array(parts, object).reshape(sides)
    for axis, transform in enumerate(transforms):
        grid = np.apply_along_axis(lambda line, how: np.array(how(*line), object), axis, grid, transform)
    return list(grid.ravel())


def _parts(x: Load, tilings: Sequence[Tiling], counts: Sequence[int]) -> list[Load]:
    """Each place of a tile, over all tiles."""
    parts = [x]
    for tiling, count in zip(tilings, counts, strict=True):
        parts = [tiling.part(one, index) for one in parts for index in range(count)]
    return parts


def convolve(
    program: Program,
    padded: Load,
    kernel: NDArray[Any],
    windows: Windows,
    tilings: Sequence[Tiling],
    finish: Callable[[Expr], Expr],
    target: Load,
) -> None:
    """Write `finish` of the sums, which are `gain` times too large, to `target`."""
    filters = [one.filter for one in tilings]
    sides = [len(one.taps) for one in filters]
    shorts = [apply("convert", part, dtype=SHORT) for part in _parts(padded, tilings, sides)]
    factors = _across(shorts, sides, [one.before for one in filters])
    stored = [allocate(factor.shape, SHORT, CHANNELS) for factor in factors]
    program.write(list(zip(stored, factors, strict=True)))

    places, weights = _parts(target, tilings, [one.outputs for one in filters]), kernel.astype(np.float32)
    taps = list(windows.taps)
    for tiling in tilings:
        taps[tiling.axis - 2] = 1
    rest, sums = replace(windows, shape=places[0].shape, taps=taps), []
    for factor, rows in zip(stored, product(*(one.taps for one in filters)), strict=True):
        mixed, words = weights, replace(rest.inputs(factor, 2), dtype=WORD)
        for tiling, row in zip(tilings, rows, strict=True):
            mixed = np.expand_dims(np.moveaxis(mixed, tiling.axis, -1) @ np.array(row, np.float32), tiling.axis)
        sums.append(fold("shorts", 4, words, kernel_for(words, in_words(mixed.astype(np.int16)))))
    results = _across(sums, sides, [one.after for one in filters])
    program.write([(place, finish(total)) for place, total in zip(places, results, strict=True)])

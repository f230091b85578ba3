"""Operators that fold axes or windows without weights, and bilinear resizing."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.arithmetic import as_float, exp, integers
from edgesod.native.expressions import BYTE, Expr, apply, fold, known, reduces
from edgesod.native.program import CHANNELS, Program
from edgesod.native.windows import Windows


def over(program: Program, op: str, x: Expr, axes: Sequence[int]) -> Expr:
    """The folded axes stay, with one element each."""
    x, rank = program.settle(x) if reduces(x) else x, len(x.shape)
    folded = sorted(axis % rank for axis in axes)
    sides = tuple(1 if axis in folded else side for axis, side in enumerate(x.shape))
    places = [rank + folded.index(axis) if axis in folded else axis for axis in range(rank)]
    return fold(op, rank, moves.spread(x, (*sides, *(x.shape[axis] for axis in folded)), places))


def mean(program: Program, x: Expr, axes: Sequence[int]) -> Expr:
    return over(program, "add", x, axes) * (1 / math.prod(x.shape[axis] for axis in axes))


def _for_each(program: Program, summary: Expr, x: Expr) -> Expr:
    return moves.spread(program.store(summary), x.shape)


def softmax_parts(program: Program, x: Expr, axis: int) -> tuple[Expr, Expr]:
    """The powers, and what each row of them is multiplied by."""
    x = program.settle(x)
    powers = program.store(exp(x - _for_each(program, over(program, "max", x, [axis]), x)))
    return powers, program.store(apply("div", 1.0, over(program, "add", powers, [axis])))


def softmax(program: Program, x: Expr, axis: int) -> Expr:
    powers, factors = softmax_parts(program, x, axis)
    return powers * moves.spread(factors, x.shape)


def standardise(program: Program, x: Expr, axes: Sequence[int], epsilon: float) -> Expr:
    x = program.settle(x)
    centred = x - _for_each(program, mean(program, x, axes), x)
    deviation = apply("sqrt", mean(program, centred * centred, axes) + epsilon)
    return centred * _for_each(program, apply("div", 1.0, deviation), x)


def _reach(x: Expr, windows: Windows) -> list[int]:
    """The pads, with what a last window that hangs over the edge needs."""
    sides = zip(x.shape[2:], windows.shape[2:], windows.strides, windows.taps, windows.dilations, strict=True)
    lacking = [(count - 1) * stride + (taps - 1) * step + 1 - side for side, count, stride, taps, step in sides]
    return [*windows.pads[:2], *(max(lacking[axis] - windows.pads[axis], 0) for axis in (0, 1))]


def max_pool(program: Program, x: Expr, windows: Windows) -> Expr:
    return fold("max", 4, windows.slide(program.padded(x, _reach(x, windows), 0 if x.dtype == BYTE else -math.inf)))


def average_pool(program: Program, x: Expr, windows: Windows, counts_pads: bool) -> Expr:
    (source, scale, zero), counts = integers(x) or (x, 1.0, 0), []
    for axis in (0, 1):
        before, after = windows.pads[axis::2] if counts_pads else (0, 0)
        starts = np.arange(windows.shape[axis + 2]) * windows.strides[axis] - windows.pads[axis]
        places = np.add.outer(starts, np.arange(windows.taps[axis]) * windows.dilations[axis])
        counts.append(((places >= -before) & (places < x.shape[axis + 2] + after)).sum(1))
    total = fold("add", 4, as_float(windows.slide(program.padded(source, _reach(x, windows), zero))))
    factors = scale / np.outer(*counts)
    total = total - zero * math.prod(windows.taps) if zero else total
    return total * moves.spread(known(factors if np.ptp(factors) else factors[:1, :1]), total.shape)


def _between(x: Expr, axis: int, positions: NDArray[Any]) -> Expr:
    """Linear interpolation along one axis."""
    at = positions.clip(0, x.shape[axis] - 1)
    first = at.astype(int)
    before, after = (moves.take(x, axis, places) for places in (first, np.minimum(first + 1, x.shape[axis] - 1)))
    return (after - before) * moves.spread(known(at - first), before.shape, [axis]) + before


def bilinear(program: Program, x: Expr, rows: NDArray[Any], columns: NDArray[Any]) -> Expr:
    """The map at those positions."""
    source, scale, zero = integers(x := program.settle(x)) or (x, 1.0, 0)
    wide = _between(as_float(source), 3, columns)
    if len(rows) > 2 * x.shape[2] or x.shape[CHANNELS] < program.cpu.lanes:  # each row is read often, or slowly
        wide = program.store(wide)
    result = _between(wide, 2, rows)
    return (result - zero if zero else result) * scale if source is not x else result

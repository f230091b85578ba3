"""Operators that fold axes or windows without weights."""

import math
from collections.abc import Sequence

import numpy as np

from edgesod.native import moves
from edgesod.native.arithmetic import as_float, clamp, exp, log
from edgesod.native.expressions import BYTE, Expr, apply, fold, known, reduces
from edgesod.native.program import Program
from edgesod.native.rounding import integers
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
    powers = program.store(exp(x - _for_each(program, over(program, "max", x, [axis]), x), bounded=True))
    return powers, program.store(apply("div", 1.0, over(program, "add", powers, [axis])))


def softmax(program: Program, x: Expr, axis: int) -> Expr:
    powers, factors = softmax_parts(program, x, axis)
    return powers * moves.spread(factors, x.shape)


def log_sum_exp(program: Program, x: Expr, axes: Sequence[int]) -> Expr:
    x, largest = program.settle(x), float(np.finfo(np.float32).max)
    top = program.store(clamp(over(program, "max", x, axes), -largest, largest))  # or infinities would cancel
    return log(over(program, "add", exp(x - moves.spread(top, x.shape)), axes)) + top


def log_softmax(program: Program, x: Expr, axis: int) -> Expr:
    x = program.settle(x)
    return x - _for_each(program, log_sum_exp(program, x, [axis]), x)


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

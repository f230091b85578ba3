"""Matrices as 16-bit integers, which x86 multiplies nearly twice as fast as floats.

Rounded values stay exact. Floats are scaled so that each row has the length `LARGEST`. By Cauchy and Schwarz, the
product of two such rows fits 32 bits.
"""

import math
from functools import partial

import numpy as np

from edgesod.native import moves, reductions
from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import FLOAT, WORD, Expr, Literal, apply, known
from edgesod.native.program import Program, is_cheap
from edgesod.native.rounding import integers

#: Under 2¹⁵, with room for the rounding of floats.
LARGEST = 32700.0
#: Longer rows would be too coarse.
MAX_LENGTH = 2048
#: A row counts as at least this long, since the squares of less would vanish.
FAINTEST = 1e-15


def turned(x: Expr) -> Expr:
    return moves.transpose(x, [*range(len(x.shape) - 2), len(x.shape) - 1, len(x.shape) - 2])


def in_pairs(x: Expr, once: bool = False) -> Expr:
    """Floats, rounded to shorts. A word holds one from each half of the last axis.

    The halves of an odd length share the middle one, so one of a product's factors must hold it only `once`.
    """
    last, half = len(x.shape) - 1, math.ceil(x.shape[-1] / 2)
    low, high = (moves.take(x, last, np.arange(half) + start) for start in (0, x.shape[-1] - half))
    if once and x.shape[-1] % 2:
        high = high * moves.spread(known(np.arange(half) > 0), high.shape)
    # Added to 1.5 · 2²³, a float is rounded and lands in the lowest bits.
    low, high = (apply("bits", one + 1.5 * 2**23, dtype=WORD) for one in (low, high))
    return apply("or", apply("and", low, 0xFFFF), apply("shift", high, 16))


def _in_steps(program: Program, x: Expr) -> tuple[Expr, Expr]:
    """`x` in steps that fit shorts, and a column of each row's step."""
    x = x if is_cheap(x) else program.settle(x)
    if behind := integers(x):
        return as_float(behind[0]) - behind[2], Literal(FLOAT, (*x.shape[:-1], 1), behind[1])
    squares = program.store(reductions.over(program, "add", x * x, [-1]))
    steps = program.store(apply("max", apply("sqrt", squares), FAINTEST) * (1 / LARGEST), -2)
    return x * moves.spread(program.store(apply("div", 1.0, steps)), x.shape), steps


def left_factor(program: Program, x: Expr) -> tuple[Expr, Expr]:
    """Its words, and a column of steps."""
    rows, steps = _in_steps(program, x)
    words = in_pairs(rows)
    return program.copy(words, min((-1, -2), key=partial(program.cycles, words))), steps


def right_factor(program: Program, x: Expr) -> tuple[Expr, Expr]:
    """Its words, row by row, and a row of steps. Several products may share them."""
    if (x, WORD) not in program.copies:
        columns, steps = _in_steps(program, turned(x))
        words = turned(in_pairs(columns, once=True))
        if program.cycles(words, -1) > 1.5 * program.cycles(words):  # so that half as many numbers are gathered
            words = program.store(words)
        program.copies[x, WORD], program.copies[x, FLOAT] = program.copy(words, -1), turned(steps)
    return program.copies[x, WORD], program.copies[x, FLOAT]

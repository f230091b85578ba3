"""A costly function from bytes to bytes, such as a GELU between two roundings, as a table of its 256 values."""

import math
from dataclasses import replace
from functools import cache

import numpy as np

from edgesod.native import moves
from edgesod.native.expressions import BYTE, Apply, Expr, Literal, Load, apply, is_op, known, reduces, view, walk
from edgesod.native.program import Program

#: Looking up 32 bytes takes about as long as this many instructions on floats.
LOOKUP = 56
#: Fewer do not repay filling a table.
MIN_ELEMENTS = 4096


def _source(x: Expr) -> Expr | None:
    """The earliest bytes that `x` is a function of, with nothing else but numbers."""

    @cache
    def sources(part: Expr) -> frozenset[Expr]:
        if isinstance(part, Literal):
            return frozenset()
        if type(part) is Apply:
            found = frozenset[Expr]().union(*map(sources, part.args[:1] if is_op(part, "lookup") else part.args))
            if len(found) == 1 and next(iter(found)).dtype == BYTE:
                return found
        return frozenset([part])

    (source,) = sources(x) or (x,)
    return None if source is x else source


def _at_each_level(x: Expr, source: Expr) -> Expr:
    levels = known(np.arange(256), BYTE)

    @cache
    def visit(part: Expr) -> Expr:
        if part is source:
            return levels
        if isinstance(part, Load):  # an earlier table
            return view(part.buffer, BYTE, [np.zeros(256, int)])
        own = replace(part, shape=levels.shape)
        return replace(own, args=tuple(map(visit, own.args))) if isinstance(own, Apply) else own

    return visit(x)


def tabulated(program: Program, x: Expr) -> Expr:
    """The same bytes, by a table if that is quicker. A small kernel fills it, with the arithmetic that it replaces.

    The table has two halves of eight rows. Each row but a half's first holds its difference from the one before.
    """
    if (source := _source(x)) is None:
        return x
    function = _at_each_level(x, source)
    steps = (part.op for part in walk(function) if isinstance(part, Apply))
    cost = sum(LOOKUP if op == "lookup" else 32 / program.cpu.lanes for op in steps)
    if cost < LOOKUP or math.prod(x.shape) < MIN_ELEMENTS:
        return x
    values, later = program.store(function), np.arange(256) % 128 >= 16
    rows = program.store(values - moves.take(values, 0, np.arange(256) - 16 * later) * known(later, BYTE))
    table = moves.spread(rows.at(0, slice(1)), x.shape)
    return apply("lookup", program.store(source) if reduces(source) else source, table)

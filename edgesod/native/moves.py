"""Operators that only choose other elements, as changes to an expression's tables."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native.expressions import Expr, Shape, Table, Tables, UnsupportedError, remap


class TangledError(UnsupportedError):
    """An axis cannot be split, since its elements lie in no grid. A dense copy's can."""


def joined(tables: Sequence[Table]) -> Table:
    """The table of several axes as one."""
    return reduce(lambda outer, inner: np.add.outer(outer, inner).ravel(), tables, np.zeros(1, np.int64))


def _split(table: Table, sides: Shape) -> list[Table]:
    grid, axes = table.reshape(sides), range(len(sides))
    parts = [grid[tuple(slice(None) if one == axis else 0 for one in axes)] - table[0] for axis in axes]
    parts[0] = parts[0] + table[0]
    if len(sides) > 1 and not np.array_equal(joined(parts), table):
        raise TangledError("an axis that cannot be split")
    return parts


def _groups(before: Shape, after: Shape) -> list[tuple[slice, slice]]:
    """The shortest runs of old and new axes that hold the same elements. Neither shape is empty."""
    ends = [{math.prod(sides[:end]): end for end in range(1, len(sides) + 1)} for sides in (before, after)]
    cuts = [(0, 0), *((ends[0][count], ends[1][count]) for count in sorted(ends[0].keys() & ends[1].keys()))]
    return [(slice(old[0], new[0]), slice(old[1], new[1])) for old, new in pairwise(cuts)]


def reshape(x: Expr, shape: Shape) -> Expr:
    if x.shape == shape:
        return x
    groups = _groups(x.shape, shape)
    return remap(x, shape, lambda tables: [t for old, new in groups for t in _split(joined(tables[old]), shape[new])])


def transpose(x: Expr, order: Sequence[int]) -> Expr:
    return remap(x, tuple(x.shape[axis] for axis in order), lambda tables: [tables[axis] for axis in order])


def take(x: Expr, axis: int, indices: NDArray[Any]) -> Expr:
    """The indices' axes take the place of `axis`."""

    def move(tables: Tables) -> list[Table]:
        return [*tables[:axis], *_split(tables[axis][indices.ravel()], indices.shape), *tables[axis + 1 :]]

    return remap(x, (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), move)


def spread(x: Expr, shape: Shape, axes: Sequence[int] | None = None) -> Expr:
    """Broadcast. `axes` says where each of its own goes; by default they come last, as in NumPy."""
    if axes is None and x.shape == shape:
        return x
    places = list(range(len(shape) - len(x.shape), len(shape)) if axes is None else axes)

    def move(tables: Tables) -> list[Table]:
        own = dict(zip(places, tables, strict=True))
        return [np.broadcast_to(own.get(axis, np.int64(0)), side) for axis, side in enumerate(shape)]

    return remap(x, shape, move)


def window(x: Expr, axis: int, starts: NDArray[Any], taps: NDArray[Any]) -> Expr:
    """`axis` goes over the windows' starts, and a new last axis over their taps."""
    both = take(x, axis, np.add.outer(starts, taps))
    return transpose(both, [*(one for one in range(len(both.shape)) if one != axis + 1), axis + 1])

"""The kernels of a graph, in order. An expression becomes one when its elements must lie in memory."""

import math
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from edgesod.native import moves
from edgesod.native.expressions import (
    BYTE,
    ITEM,
    Buffer,
    Expr,
    Literal,
    Load,
    Margin,
    Shape,
    reduces,
    strided,
    view,
    walk,
)
from edgesod.native.loops import Chain, Nest, Store
from edgesod.native.rounding import dequantize, integers
from edgesod.runtime.executable import ALIGNMENT, Cpu

#: The axis of a map's channels.
CHANNELS = 1
#: In parts of an expression.
CHEAP = 6


def allocate(shape: Shape, dtype: str, innermost: int = -1, margin: Margin | None = None) -> Load:
    """Fresh memory. The other axes lie in their own order."""
    edges = (0, 0, margin.rows, margin.columns) if margin else (0,) * len(shape)
    whole = tuple(side + 2 * edge for side, edge in zip(shape, edges, strict=True))
    tables = strided(whole, dtype, sorted(range(len(shape)), key=lambda axis: axis == innermost % len(shape)))
    inside = tuple(table[edge : len(table) - edge] for table, edge in zip(tables, edges, strict=True))
    margin = margin if any(edges) else None
    return view(Buffer(math.prod(whole) * ITEM[dtype].itemsize, None, margin, inside, ITEM[dtype]), dtype, inside)


def spaced(shape: Shape, dtype: str, innermost: int) -> Load:
    """Fresh memory. Rows of a multiple of four cache lines get one more, or a column would crowd into few sets."""
    axis, line = innermost % len(shape), ALIGNMENT // ITEM[dtype].itemsize
    side = shape[axis] + (0 if shape[axis] % (4 * line) else line)
    return allocate((*shape[:axis], side, *shape[axis + 1 :]), dtype, axis).at(axis, slice(shape[axis]))


def is_stored(x: Expr) -> bool:
    """Whether reading it again costs no more than reading a copy."""
    return isinstance((integers(x) or (x,))[0], Load | Literal)


def is_cheap(x: Expr) -> bool:
    """Whether computing it twice is quicker than storing it."""
    return not reduces(x) and len(list(walk(x))) <= CHEAP


class Program:
    #: The number of leading axes that count a tensor's pieces.
    pinned = 0

    def __init__(self, cpu: Cpu, rounds: bool = False) -> None:
        self.cpu, self.kernels = cpu, list[Nest | Chain]()
        #: Whether the graph is in INT8, so that attention need be no finer than 16 bits.
        self.rounds = rounds
        #: Operands that were stored for one product and may serve others, by their source and its new form.
        self.copies: dict[tuple[Expr, object], Expr] = {}

    def _allocate(self, shape: Shape, dtype: str, innermost: int, margin: Margin | None) -> Load:
        return allocate(shape, dtype, innermost, margin)

    def write(self, stores: Sequence[Store]) -> None:
        self.kernels.append(Nest(stores, self.cpu, self.pinned))

    def _plan(
        self, parts: Sequence[Expr], axis: int, innermost: int | None, margin: Margin | None
    ) -> tuple[Load, list[Nest]]:
        first, ends = parts[0], np.cumsum([part.shape[axis] for part in parts]).tolist()
        shape = tuple(ends[-1] if one == axis else side for one, side in enumerate(first.shape))
        if innermost is None and margin and first.dtype == BYTE:
            innermost = CHANNELS  # as an integer layer reads it
        # Among equals, a map's channels come first.
        free = sorted(range(self.pinned, len(shape)), key=lambda one: (len(shape) != 4 or one != CHANNELS, -one))
        options = []
        for last in [one for one in free if shape[one] > 1] or [-1] if innermost is None else [innermost]:
            whole = self._allocate(shape, first.dtype, last, margin)
            places = (whole.at(axis, slice(start, end)) for start, end in pairwise([0, *ends]))
            options.append((whole, [Nest([one], self.cpu, self.pinned) for one in zip(places, parts, strict=True)]))
        least = min(costs := [sum(nest.cycles for nest in nests) for _, nests in options])
        enough = least + min(least, math.prod(shape)) / 10
        return next(option for option, cost in zip(options, costs, strict=True) if cost <= enough)

    def _innermost(self, x: Expr) -> int:
        """In the layout that is quickest to write."""
        tables = self._plan([x], 0, None, None)[0].tables
        return min(range(len(tables)), key=lambda axis: (x.shape[axis] == 1, np.ptp(tables[axis][:2])))

    def cycles(self, x: Expr, innermost: int | None = None) -> float:
        """What `store` would cost."""
        return self._plan([x], 0, innermost, None)[1][0].cycles

    def join(
        self, parts: Sequence[Expr], axis: int, innermost: int | None = None, margin: Margin | None = None
    ) -> Load:
        """Compute each part into its place. By default, in the layout that is quickest to write."""
        whole, nests = self._plan(parts, axis, innermost, margin)
        self.kernels += nests
        return whole

    def store(self, x: Expr, innermost: int | None = None, margin: Margin | None = None) -> Load:
        return self.join([x], 0, innermost, margin)

    def copy(self, x: Expr, innermost: int | None = None) -> Expr:
        """For a product that reads `x` many times. Several may share it."""
        if (x, innermost) not in self.copies:
            target = spaced(x.shape, x.dtype, self._innermost(x) if innermost is None else innermost)
            self.write([(target, x)])
            self.copies[x, innermost] = target
        return self.copies[x, innermost]

    def framed(self, x: Expr, around: Sequence[Sequence[int]], fill: float) -> Load:
        """`x` with that many of `fill` before and after it, along each axis."""
        sides = tuple(side + sum(ends) for side, ends in zip(x.shape, around, strict=True))
        inside = whole = allocate(sides, x.dtype, self._innermost(x))
        for axis, (before, _) in enumerate(around):
            if len(rim := np.delete(np.arange(sides[axis]), own := slice(before, before + x.shape[axis]))):
                self.write([(edge := inside.at(axis, rim), Literal(x.dtype, edge.shape, fill))])
            inside = inside.at(axis, own)
        self.write([(inside, x)])
        return whole

    def settle(self, x: Expr, margin: Margin | None = None) -> Expr:
        """`x`, for reading more than once. Integers stay integers."""
        if is_stored(x):
            return x
        if behind := integers(x):
            return dequantize(self.store(behind[0], margin=margin), *behind[1:])
        return self.store(x, margin=margin)

    def reshape(self, x: Expr, shape: Shape) -> Expr:
        try:
            return moves.reshape(x, shape)
        except moves.TangledError:
            if behind := integers(x):
                return dequantize(self.reshape(behind[0], shape), *behind[1:])
            return moves.reshape(self.store(x, -1), shape)

    def padded(self, x: Expr, pads: Sequence[int], fill: float, innermost: int | None = None) -> Load:
        """A map with even strides, and `fill` around it. The pads are top, left, bottom and right."""
        needed = Margin(max(pads[0::2]), max(pads[1::2]), fill) if any(pads) else None
        if not isinstance(x, Load) or not _can_pad(x, needed, innermost):
            x = self.store(x, innermost, needed)
        tables, margin = list(x.tables), x.buffer.margin
        if needed and margin:
            for axis, edge in ((2, margin.rows), (3, margin.columns)):
                if edge:  # the first entry is that many steps in
                    before, after = pads[axis - 2 :: 2]
                    tables[axis] = np.arange(edge - before, edge + x.shape[axis] + after) * (tables[axis][0] // edge)
        return view(x.buffer, x.dtype, tables)


class Piecewise(Program):
    """Kernels for a `Chain`. What they store lasts only while one piece is worked on."""

    def __init__(self, cpu: Cpu, pieces: Shape) -> None:
        super().__init__(cpu)
        self.pieces, self.pinned = pieces, len(pieces)

    def _allocate(self, shape: Shape, dtype: str, innermost: int, margin: Margin | None) -> Load:
        own = allocate(shape[self.pinned :], dtype, innermost % len(shape) - self.pinned)
        return view(
            Buffer(own.buffer.size, private=True), dtype, [*(np.zeros(n, int) for n in self.pieces), *own.tables]
        )

    def chain(self) -> Chain:
        return Chain(math.prod(self.pieces), [work for work in self.kernels if isinstance(work, Nest)])


def _can_pad(x: Load, needed: Margin | None, innermost: int | None) -> bool:
    own, margin, item = x.buffer.tables, x.buffer.margin, ITEM[x.dtype].itemsize
    if innermost is not None and (np.diff(x.tables[innermost]) != item).any():
        return False
    if any(np.diff(table, 2).any() for table in x.tables[1:]):
        return False
    if needed is None:
        return True
    if margin is None or margin.fill != needed.fill or margin.rows < needed.rows or margin.columns < needed.columns:
        return False
    whole_planes = all(np.array_equal(x.tables[axis], own[axis]) for axis in (2, 3))
    return whole_planes and all(np.isin(x.tables[axis], own[axis]).all() for axis in (0, 1))

"""Tensors that are not computed yet: trees of arithmetic whose leaves read memory.

A leaf has a table of byte offsets for each axis, and an element lies at the sum of its axes' entries. Transposing,
slicing, broadcasting and sliding a window only change tables, so they cost nothing when the code runs.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Shape = tuple[int, ...]
Table = NDArray[np.int64]
Tables = tuple[Table, ...]

#: LLVM's names. A byte is unsigned, and a truth value is the float 0 or 1.
FLOAT, BYTE, SHORT, WORD = "float", "i8", "i16", "i32"
ITEM: dict[str, np.dtype[Any]] = {
    FLOAT: np.dtype("f4"),
    BYTE: np.dtype("u1"),
    SHORT: np.dtype("i2"),
    WORD: np.dtype("i4"),
}


class UnsupportedError(Exception):
    """The graph holds something for which there is no kernel."""


@dataclass(frozen=True)
class Margin:
    """Rows and columns around each plane of a map, which hold `fill` and are never written."""

    rows: int
    columns: int
    fill: float


@dataclass(frozen=True, eq=False)
class Buffer:
    size: int
    #: A constant's elements.
    data: NDArray[Any] | None = None
    margin: Margin | None = None
    #: Both of the whole tensor that was stored here, without the margin.
    tables: Tables = ()
    dtype: np.dtype[Any] | None = None
    #: Each thread has its own, which holds one piece of a chain of kernels at a time.
    private: bool = False


@dataclass(frozen=True, eq=False)
class Expr:
    dtype: str
    shape: Shape

    def __add__(self, other: "Expr | float") -> "Expr":
        return apply("add", self, other)

    def __sub__(self, other: "Expr | float") -> "Expr":
        return apply("sub", self, other)

    def __mul__(self, other: "Expr | float") -> "Expr":
        return apply("mul", self, other)

    def __truediv__(self, other: "Expr | float") -> "Expr":
        return apply("div", self, other)


@dataclass(frozen=True, eq=False)
class Literal(Expr):
    value: float


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: Buffer
    tables: Tables

    def at(self, axis: int, places: Table | slice) -> "Load":
        return view(self.buffer, self.dtype, (*self.tables[:axis], self.tables[axis][places], *self.tables[axis + 1 :]))


@dataclass(frozen=True, eq=False)
class Apply(Expr):
    op: str
    args: tuple[Expr, ...]


@dataclass(frozen=True, eq=False)
class Reduce(Apply):
    """Folds its arguments' further axes, which follow its own. They hold no other `Reduce`.

    "add", "max" and "min" have one argument. "bytes" and "shorts" add up products of the numbers packed in two words.
    "runs" gives the sums of "bytes" another way, and runs.py says from what.
    """


def apply(op: str, *args: Expr | float, dtype: str | None = None) -> Expr:
    first = next(one for one in args if isinstance(one, Expr))
    operands = tuple(one if isinstance(one, Expr) else Literal(first.dtype, first.shape, one) for one in args)
    return Apply(dtype or first.dtype, first.shape, op, operands)


def fold(op: str, rank: int, *args: Expr) -> Expr:
    """Keeps the first `rank` axes."""
    return Reduce(args[0].dtype, args[0].shape[:rank], op, args)


def is_op(x: Expr, op: str) -> bool:
    return type(x) is Apply and x.op == op


def strided(shape: Shape, dtype: str, order: Sequence[int] | None = None) -> Tables:
    """Of a dense tensor whose axes lie in memory in that order, the last one innermost."""
    tables, stride = {}, ITEM[dtype].itemsize
    for axis in reversed(order or range(len(shape))):
        tables[axis], stride = np.arange(shape[axis]) * stride, stride * shape[axis]
    return tuple(tables[axis] for axis in range(len(shape)))


def view(buffer: Buffer, dtype: str, tables: Sequence[Table]) -> Load:
    return Load(dtype, tuple(map(len, tables)), buffer, tuple(tables))


def known(array: NDArray[Any], dtype: str = FLOAT) -> Expr:
    if array.size == 1:
        return Literal(dtype, array.shape, array.astype(ITEM[dtype]).item())
    data = np.ascontiguousarray(array, ITEM[dtype]).ravel()
    return view(Buffer(data.nbytes, data), dtype, strided(array.shape, dtype))


def walk(*roots: Expr) -> Iterator[Expr]:
    """Each part once."""
    seen, waiting = set[Expr](), list(reversed(roots))
    while waiting:
        if (x := waiting.pop()) not in seen:
            seen.add(x)
            yield x
            waiting += reversed(x.args) if isinstance(x, Apply) else ()


def reduces(x: Expr) -> bool:
    return any(isinstance(part, Reduce) for part in walk(x))


def remap(x: Expr, shape: Shape, move: Callable[[Tables], Sequence[Table]]) -> Expr:
    """`x` in another shape. `move` gives each leaf's new tables for its own, without those of folded axes."""
    rank, moved = len(x.shape), dict[Expr, Expr]()

    def visit(part: Expr) -> Expr:
        if part not in moved:
            changes: dict[str, Any] = {"shape": shape + part.shape[rank:]}
            if isinstance(part, Load):
                changes["tables"] = (*move(part.tables[:rank]), *part.tables[rank:])
            elif isinstance(part, Apply):
                changes["args"] = tuple(map(visit, part.args))
            moved[part] = replace(part, **changes)
        return moved[part]

    return visit(x)

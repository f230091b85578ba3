"""From tensors' axes to a kernel's loops: which one runs along the vectors, and how much stays in registers."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress

import numpy as np

from edgesod.native.expressions import BYTE, FLOAT, ITEM, Apply, Expr, Load, Reduce, Table, is_op, walk
from edgesod.runtime.executable import ALIGNMENT, Cpu

#: Where to write, and what. The stores of one kernel have one shape, and their reductions one length.
Store = tuple[Load, Expr]
#: A kernel goes through this many bytes of weights for all its pixels before it turns to the next.
PANEL = 1 << 18
#: A filter with up to this many taps in a row has them all written out.
MAX_TAPS = 7
#: In bytes. A tile's rows that lie further apart are streams of their own, which the cache serves more slowly.
FAR = 1024
#: The weights of a sum with more terms do not stay in the nearest cache.
LONG_SUM = 256
#: For up to 32 bytes.
LOOKUP_CYCLES = 13


@dataclass(frozen=True, eq=False)
class Loop:
    #: For each leaf and step, in bytes from the first step.
    offsets: Table
    folded: bool

    @property
    def size(self) -> int:
        return int(self.offsets.shape[1])

    @cached_property
    def strides(self) -> list[int | None]:
        """For each leaf, None if its steps are uneven."""
        steps = np.diff(self.offsets)
        even = (steps == steps[:, :1]).all(1).tolist()
        return [step if same else None for step, same in zip(steps[:, 0].tolist(), even, strict=True)]

    def split(self, inner: int) -> "list[Loop] | None":
        if self.size % inner or not 1 < inner < self.size:
            return None
        grid = self.offsets.reshape(len(self.offsets), -1, inner)
        exact = np.array_equal(grid, grid[:, :, :1] + grid[:, :1])
        return [Loop(grid[:, :, 0], self.folded), Loop(grid[:, 0], self.folded)] if exact else None

    def evened(self) -> "list[Loop]":
        """As nested loops, where that gives a leaf even steps."""
        for row, stride in zip(self.offsets, self.strides, strict=True):
            if stride is None and (parts := self.split(int((np.diff(row) != row[1]).argmax()) + 1)):
                return [loop for part in parts for loop in part.evened()]
        return [self]


@dataclass(frozen=True)
class Tile:
    """What a kernel computes at once: `width` steps of one loop as a vector, for `height` steps of another."""

    along: Loop | None
    width: int
    across: Loop | None = None
    height: int = 1

    def extent(self, loop: Loop) -> int:
        return self.width if loop is self.along else self.height if loop is self.across else 1

    def blocks(self, loop: Loop) -> int:
        """The last overlaps the one before it if it must."""
        return -(-loop.size // self.extent(loop))


class Nest:
    """The loops of one kernel, outermost first. Its targets are its first leaves.

    The first `pinned` axes stay outermost, in their order, and each of their steps is a task.
    """

    def __init__(self, stores: Sequence[Store], cpu: Cpu, pinned: int = 0) -> None:
        self.stores, self.cpu, rank = stores, cpu, len(stores[0][0].shape)
        parts = list(walk(*(value for _, value in stores)))
        self.leaves = [target for target, _ in stores] + [part for part in parts if isinstance(part, Load)]
        self.reductions = [part for part in parts if isinstance(part, Reduce)]
        self._fixed = [leaf.buffer.data is not None for leaf in self.leaves]
        self._products = any(one.op in ("bytes", "shorts", "runs") for one in self.reductions)
        self._runs = any(one.op == "runs" for one in self.reductions)
        #: Whether a leaf is read at each step of a fold.
        self._inner = [
            len(leaf.shape) > rank and (not self._runs or bool(np.ptp(leaf.tables[-1]))) for leaf in self.leaves
        ]
        steps = [len(part.shape) > rank for part in parts if isinstance(part, Apply)]
        self._inner_steps, self._outer_steps = max(sum(steps), len(self.reductions)), steps.count(False)
        self._lookups = sum(is_op(part, "lookup") for part in parts)
        self._fetches = [part.args for part in parts if isinstance(part, Apply) and part.op == "fetch"]

        self.starts, self.pinned, loops = [0] * len(self.leaves), list[Loop](), list[Loop]()
        for axis, side in enumerate(max(self.leaves, key=lambda leaf: len(leaf.shape)).shape):
            offsets = np.zeros((len(self.leaves), side), np.int64)
            for row, leaf in enumerate(self.leaves):
                if axis < len(leaf.tables):
                    offsets[row] = leaf.tables[axis] - leaf.tables[axis][0]
                    self.starts[row] += int(leaf.tables[axis][0])
            (self.pinned if axis < pinned else loops).extend(Loop(offsets, axis >= rank).evened() if side > 1 else [])
        read = next((row for row, inner in enumerate(self._inner) if inner and not self._fixed[row]), 0)
        loops, run = (loops[:-2], loops[-2:]) if self._runs else (loops, [])  # its halves and steps stay innermost
        loops.sort(key=lambda loop: (loop.folded, -abs(loop.offsets[read if loop.folded else 0, 1])))
        self.loops = [*self.pinned, *self._merged(loops), *run]
        self.cycles, self.tile = min(((self._cost(tile), tile) for tile in self._tiles()), key=lambda pair: pair[0])

    def _merged(self, loops: list[Loop]) -> list[Loop]:
        """Neighbours become one loop where every leaf runs on from one to the next. Constants are laid out to suit.

        For runs, it is enough that the pixels of the inputs do: fuller tiles repay looking up the results' places.
        """
        merged = loops[:1]
        for inner in loops[1:]:
            outer = merged.pop()
            continues = [
                (first == 0) == (second == 0) if fixed else second is not None and first == second * inner.size
                for first, second, fixed in zip(outer.strides, inner.strides, self._fixed, strict=True)
            ]
            if self._runs and not self.is_dense(0, inner) and not any(compress(inner.offsets[:, 1], self._fixed)):
                continues = list(compress(continues, self._inner))
            if outer.folded == inner.folded and all(continues):
                both = outer.offsets[:, :, None] + inner.offsets[:, None]
                merged.append(Loop(both.reshape(len(both), -1), inner.folded))
            else:
                merged += [outer, inner]
        return merged

    @property
    def folded(self) -> list[Loop]:
        return [loop for loop in self.loops if loop.folded]

    @property
    def free(self) -> list[Loop]:
        return [loop for loop in self.loops[len(self.pinned) :] if not loop.folded]

    def is_dense(self, row: int, loop: Loop) -> bool:
        """Whether a leaf's elements along the loop are neighbours in memory."""
        return self._fixed[row] or loop.strides[row] == ITEM[self.leaves[row].dtype].itemsize

    def fetches_whole(self, leaf: Expr, offsets: Expr, loop: Loop) -> bool:
        """Whether what a "fetch" reads along the loop lies side by side."""
        own, other = (next(row for row, one in enumerate(self.leaves) if one is x) for x in (leaf, offsets))
        return self.is_dense(own, loop) and loop.strides[other] == 0

    def taps(self, tile: Tile) -> Loop | None:
        """The innermost folded loop, if it slides along the tile so that neighbours share what they load."""
        if self._products or not self.folded or tile.across is None or (last := self.folded[-1]) is tile.along:
            return None
        pairs = zip(last.strides, tile.across.strides, self._fixed, strict=True)
        slides = any(first and second and not fixed and second in (first, 2 * first) for first, second, fixed in pairs)
        return last if slides and last.size <= MAX_TAPS else None

    def _tiles(self) -> Iterator[Tile]:
        yield Tile(None, 1)
        lanes, free = self.cpu.lanes, self.free[::-1]
        may_overlap = all(one.op in ("max", "min") for one in self.reductions)
        for along in (*free, *([] if self._runs else self.folded)):
            fits = [2**power for power in range(7, 0, -1) if 2**power <= min(along.size, 4 * lanes)]
            for width in [one for one in fits if not along.folded or may_overlap or along.size % one == 0][:3]:
                yield Tile(along, width)
                for across in (loop for loop in free if self.reductions and loop is not along):
                    vectors, taps = -(-width // lanes), self.taps(Tile(along, width, across))
                    scratch = 1 if self.cpu.vnni else {"bytes": 3, "shorts": 2, "runs": 2}.get(self.reductions[0].op, 1)
                    most = min((self.cpu.registers - scratch) // vectors - (taps.size if taps else 1), 12)
                    if most > 1:
                        yield Tile(along, width, across, -(-across.size // -(-across.size // most)))

    def _loads(self, row: int, tile: Tile) -> float:
        """What reading a leaf once for the whole tile costs, in loads from the nearest cache."""
        along, across, taps, inner = tile.along, tile.across, self.taps(tile), self._inner[row]
        count, in_vectors = 1.0, along is not None and along.strides[row] != 0
        if along and in_vectors:
            count = -(-tile.width // self.cpu.lanes) if self.is_dense(row, along) else 2.5 * tile.width
            streamed = self._products or math.prod(loop.size for loop in self.folded) > LONG_SUM
            count *= 3.5 if inner and self._fixed[row] and streamed else 1
        if across and across.strides[row] != 0:
            count *= 1 + (tile.height - 1) / taps.size if taps and taps.strides[row] else tile.height
            if abs(across.offsets[row, 1]) > FAR and not self._fixed[row]:
                count *= 2 if in_vectors else 1.1
            if inner and self.folded and not (in_vectors or self._fixed[row] or self._runs):
                # It may take one number from each cache line.
                count *= 3 if min(abs(loop.offsets[row, 1]) for loop in (across, self.folded[-1])) >= ALIGNMENT else 1
        return count * (2 if inner and self.leaves[row].dtype == BYTE else 1)

    def _cost(self, tile: Tile) -> float:
        """Roughly in cycles, for a core that does two loads and two multiplications in each."""
        vectors, sideways = -(-tile.width // self.cpu.lanes), tile.along is not None and tile.along.folded
        loads, free = [0.0, 0.0], self.free
        for row, inner in enumerate(self._inner):
            loads[inner] += self._loads(row, tile)
        cycles = (loads[0] + self._outer_steps * tile.height * (1 if sideways else vectors)) / 2 + 2
        cycles += LOOKUP_CYCLES * self._lookups * tile.height * -(-tile.width // 32)
        if tile.along:
            scattered = sum(not self.fetches_whole(leaf, offsets, tile.along) for leaf, offsets in self._fetches)
            cycles += 2 * scattered * tile.height * tile.width
        cycles += (4 + vectors) * tile.height * sideways
        if self.reductions:
            first = self.reductions[0]
            each = 0.5 if self.cpu.vnni else {"bytes": 1, "shorts": 0.65, "runs": 0.72}.get(first.op, 0.5)
            latency = len(self.reductions) * (4 if first.dtype == FLOAT or self.cpu.vnni else 1)
            step = max(self._inner_steps * vectors * tile.height * each, loads[1] / 2, latency) + loads[1] / 16 + 0.25
            # Tiles that follow each other share the most if they are cut from the innermost loops.
            step *= (1.05 if tile.across not in (None, *free[-2:]) else 1) * (
                1.25 if tile.along not in free[-1:] else 1
            )
            cycles += step * math.prod(map(tile.blocks, self.folded))
        return math.prod(map(tile.blocks, (*self.pinned, *free))) * cycles

    def in_panels(self) -> bool:
        """Put a part of the vectors' loop outermost, if what all pixels share would not stay in the cache."""
        along, tile = self.tile.along, self.tile
        if along is None or along.folded or tile.across is None:
            return False
        shared = [row for row, inner in enumerate(self._inner) if inner and tile.across.strides[row] == 0]
        column = 4 * sum(along.strides[row] != 0 for row in shared) * math.prod(loop.size for loop in self.folded)
        # Each panel reads all inputs again. And threads share cache lines if its results are shorter than one, which
        # only long sums can afford.
        inputs = sum(leaf.buffer.size for row, leaf in enumerate(self.leaves) if self._inner[row] and row not in shared)
        narrow = 16 * column > PANEL / 2 and inputs < 16 * PANEL
        least = max(tile.width, 16 if narrow else 64 // ITEM[self.leaves[0].dtype].itemsize)
        widths = [width for width in range(least, along.size, least) if along.size % width == 0]
        if widths and column * along.size > PANEL:
            parts = along.split(max((width for width in widths if column * width <= PANEL), default=widths[0]))
            if parts:
                self.loops = [parts[1] if loop is along else loop for loop in self.loops]
                self.loops.insert(len(self.pinned), parts[0])
                self.tile = Tile(parts[1], tile.width, tile.across, tile.height)
        return self.tile is not tile


@dataclass(frozen=True)
class Chain:
    """Kernels that one thread runs in turn on a piece of a tensor, so that what they hand on stays in its cache.

    A piece is an equal share of each one's pinned steps.
    """

    pieces: int
    stages: Sequence[Nest]

    @property
    def cycles(self) -> float:
        return sum(stage.cycles for stage in self.stages)

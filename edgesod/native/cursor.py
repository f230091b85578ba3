"""Where a kernel is in its loops, and how it reads and writes its leaves there."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native.assembler import vector
from edgesod.native.expressions import ITEM, Buffer, Expr, Load
from edgesod.native.loops import Loop, Nest
from edgesod.native.prefetch import prefetches
from edgesod.native.vectors import VectorAssembler


def _constant(array: NDArray[Any]) -> tuple[Buffer, int]:
    return Buffer(array.nbytes, np.ascontiguousarray(array).ravel()), 0


@dataclass(frozen=True)
class Point:
    """A row of the tile, at a tap that is written out, with the values that are known there."""

    shifts: Mapping[Loop, int]
    width: int
    values: dict[Expr, str]


class Cursor:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.tile, self.asm = nest, nest.tile, VectorAssembler(nest.cpu)
        self.rows = {leaf: row for row, leaf in enumerate(nest.leaves)}
        #: Leaves in one buffer share the pointer of the first, so that they need no register each.
        self.operands, self.bases = list[tuple[Buffer, int]](), list[int]()
        for leaf, start in zip(nest.leaves, nest.starts, strict=True):
            buffers = [buffer for buffer, _ in self.operands]
            shares = leaf.buffer in buffers and leaf.buffer.data is None
            self.bases.append(buffers.index(leaf.buffer) if shares else len(buffers))
            self.operands += [] if shares else [(leaf.buffer, start)]
        #: Each open loop's block, and the step at which that begins.
        self.block, self.step = dict[Loop, str](), dict[Loop, str]()
        self.taps, self.tables = nest.taps(self.tile), dict[bytes, int]()
        self.packed = {row: self._pack(row) for row, leaf in enumerate(nest.leaves) if leaf.buffer.data is not None}

    def _pack(self, row: int) -> tuple[dict[Loop, int], dict[Loop, int]]:
        """Lay a constant out in the order of reading. Returns its strides from block to block, and within one."""
        leaf, tile = self.nest.leaves[row], self.tile
        assert leaf.buffer.data is not None
        own = [loop for loop in self.nest.loops if loop.strides[row] != 0]
        axes = [*own, *(loop for loop in (tile.across, tile.along) if loop in own)]
        sides = [*map(tile.blocks, own), *(tile.extent(loop) for loop in axes[len(own) :] if loop)]
        grids, item = np.indices(sides, sparse=True), ITEM[leaf.dtype].itemsize
        places = np.asarray(self.nest.starts[row] // item)
        for loop, blocks in zip(own, grids, strict=False):
            steps = np.minimum(blocks * tile.extent(loop), loop.size - tile.extent(loop))
            steps = steps + (grids[axes.index(loop, len(own))] if axes.count(loop) > 1 else 0)
            places = places + loop.offsets[row][steps] // item
        self.operands[self.bases[row]] = _constant(leaf.buffer.data[places])
        strides = [item * math.prod(sides[index + 1 :]) for index in range(len(sides))]
        within = {loop: stride for loop, stride in zip(axes[len(own) :], strides[len(own) :], strict=True) if loop}
        return dict(zip(own, strides, strict=False)), within

    def _moved(self, pointer: str, distance: str | int) -> str:
        return self.asm(f"getelementptr inbounds i8, ptr {pointer}, i64 {distance}") if distance else pointer

    def _read(self, kind: str, pointer: str) -> str:
        return self.asm(f"load {kind}, ptr {pointer}, align 1, !invariant.load !0")

    def _looked_up(self, row: int, loop: Loop, shift: int) -> str:
        if (table := loop.offsets[row].tobytes()) not in self.tables:
            self.tables[table] = len(self.operands)
            self.operands.append(_constant(loop.offsets[row]))
        entry = self.asm(f"getelementptr inbounds i64, ptr %p{self.tables[table]}, i64 {self.step.get(loop, 0)}")
        return self._read("i64", self._moved(entry, 8 * shift))

    def address(self, row: int, shifts: Mapping[Loop, int]) -> str:
        pointer = f"%p{self.bases[row]}"
        fixed = 0 if row in self.packed else self.nest.starts[row] - self.operands[self.bases[row]][1]
        for loop in self.nest.loops:
            stride, shift, index = loop.strides[row], shifts.get(loop, 0), self.step.get(loop)
            if stride == 0:
                continue
            if row in self.packed:
                between, within = self.packed[row]
                stride, index = between[loop], self.block.get(loop)
                fixed += shift * within.get(loop, stride)
            elif stride is None:
                pointer, index = self._moved(pointer, self._looked_up(row, loop, shift)), None
            else:
                fixed += shift * stride
            if index:
                pointer = self._moved(pointer, self.asm(f"mul nsw i64 {index}, {stride}"))
        return self._moved(pointer, fixed)

    def _lanes(self, row: int, point: Point) -> list[str]:
        """The address of each lane, where they do not lie side by side."""
        along = self.tile.along
        if point.width == 1 or along is None or self.nest.is_dense(row, along):
            return []
        return [self.address(row, {**point.shifts, along: lane}) for lane in range(point.width)]

    def load(self, leaf: Load, point: Point) -> str:
        row, kind = self.rows[leaf], vector(leaf.dtype, point.width)
        if self.tile.along is None or self.tile.along.strides[row] == 0:
            return self.asm.splat(leaf.dtype, point.width, self._read(leaf.dtype, self.address(row, point.shifts)))
        if not (lanes := self._lanes(row, point)):
            return self._read(kind, self.address(row, point.shifts))
        return self._gather(leaf.dtype, lanes)

    def _gather(self, dtype: str, lanes: Sequence[str]) -> str:
        value, kind = "poison", vector(dtype, len(lanes))
        for lane, pointer in enumerate(lanes):
            value = self.asm(f"insertelement {kind} {value}, {dtype} {self._read(dtype, pointer)}, i32 {lane}")
        return value

    def fetch(self, leaf: Expr, offsets: Expr, point: Point) -> str:
        """What lies as many bytes behind the leaf's elements as the words of another leaf say."""
        assert isinstance(leaf, Load)
        assert isinstance(offsets, Load)

        def address(shifts: Mapping[Loop, int]) -> str:
            offset = self.asm(f"sext i32 {self._read(offsets.dtype, self.address(self.rows[offsets], shifts))} to i64")
            return self._moved(self.address(self.rows[leaf], shifts), offset)

        along = self.tile.along
        if point.width == 1 or along is None or self.nest.fetches_whole(leaf, offsets, along):
            return self._read(vector(leaf.dtype, point.width), address(point.shifts))
        return self._gather(leaf.dtype, [address({**point.shifts, along: lane}) for lane in range(point.width)])

    def prefetch(self) -> None:
        across = self.tile.across
        for row, distances, shares in prefetches(self.nest):
            for line in range(self.tile.height if across and across.strides[row] else 1):
                pointer = self.address(row, self.shifts(line))
                for loop, share in shares.items():
                    pointer = self._moved(pointer, self.asm(f"mul i64 {self.block[loop]}, {share}"))
                for distance in distances:
                    self.asm.prefetch(self.asm(f"getelementptr i8, ptr {pointer}, i64 {distance}"))

    def table(self, leaf: Expr) -> list[str]:
        """The 256 bytes that begin at a leaf, in rows of 16."""
        assert isinstance(leaf, Load)
        start = self.address(self.rows[leaf], {})
        return [self._read(vector(leaf.dtype, 16), self._moved(start, at)) for at in range(0, 256, 16)]

    def store(self, row: int, value: str, point: Point) -> None:
        dtype = self.nest.leaves[row].dtype
        kind = vector(dtype, point.width)
        writes = [
            (dtype, self.asm(f"extractelement {kind} {value}, i32 {lane}"), pointer)
            for lane, pointer in enumerate(self._lanes(row, point))
        ]
        for own, part, pointer in writes or [(kind, value, self.address(row, point.shifts))]:
            self.asm.lines.append(f"store {own} {part}, ptr {pointer}, align 1")

    def inside(
        self, loops: Sequence[Loop], body: Callable[[list[str]], list[str]], kind: str = "", carried: Sequence[str] = ()
    ) -> list[str]:
        """Write `body` within these loops. It renews the `carried` values, which are of that kind."""
        if not loops:
            return body(list(carried))
        if self.tile.blocks(loops[0]) == 1:
            return self.inside(loops[1:], body, kind, carried)

        def once(index: str, values: list[str]) -> list[str]:
            self.enter(loops[0], index)
            return self.inside(loops[1:], body, kind, values)

        results = self.asm.count("0", str(self.tile.blocks(loops[0])), once, [(kind, one) for one in carried])
        del self.block[loops[0]], self.step[loops[0]]
        return results

    def enter(self, loop: Loop, block: str) -> None:
        extent = self.tile.extent(loop)
        step = self.asm(f"mul nuw nsw i64 {block}, {extent}") if extent > 1 else block
        if loop.size % extent:
            step = self.asm.function("umin", "i64", 1, step, str(loop.size - extent))
        self.block[loop], self.step[loop] = block, step

    def shifts(self, line: int, tap: int = 0) -> dict[Loop, int]:
        return {loop: shift for loop, shift in ((self.tile.across, line), (self.taps, tap)) if loop}

"""A nest of loops as a function of its leaves' addresses and a range of tasks."""

import hashlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native.arithmetic import integers, restored
from edgesod.native.assembler import Assembler, literal, vector
from edgesod.native.expressions import BYTE, FLOAT, ITEM, Apply, Buffer, Expr, Literal, Load, Reduce, is_op
from edgesod.native.loops import Chain, Loop, Nest
from edgesod.runtime.executable import Cpu

#: The outer loops are counted through as one until they give this many tasks to share among threads.
MIN_TASKS = 48


@dataclass(frozen=True)
class Kernel:
    """`body` runs the tasks from %first to %end. %p0, %p1 and so on point at its `operands`: a buffer and an offset."""

    body: str
    declarations: set[str]
    operands: list[tuple[Buffer, int]]
    tasks: int
    cycles: float
    #: The kernels that it calls.
    stages: Sequence["Kernel"] = ()

    @cached_property
    def name(self) -> str:
        """Kernels that differ only in their operands share one function."""
        return f"@kernel.{hashlib.sha256(self.body.encode()).hexdigest()[:24]}"


def _constant(array: NDArray[Any]) -> tuple[Buffer, int]:
    return Buffer(array.nbytes, np.ascontiguousarray(array).ravel()), 0


@dataclass(frozen=True)
class _Point:
    """A row of the tile, at a tap that is written out, with the values that are known there."""

    shifts: Mapping[Loop, int]
    width: int
    values: dict[Expr, str]


class _Writer:
    def __init__(self, nest: Nest) -> None:
        self.nest, self.tile, self.asm = nest, nest.tile, Assembler(nest.cpu)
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

    def _lanes(self, row: int, point: _Point) -> list[str]:
        """The address of each lane, where they do not lie side by side."""
        along = self.tile.along
        if point.width == 1 or along is None or self.nest.is_dense(row, along):
            return []
        return [self.address(row, {**point.shifts, along: lane}) for lane in range(point.width)]

    def load(self, leaf: Load, point: _Point) -> str:
        row, kind = self.rows[leaf], vector(leaf.dtype, point.width)
        if self.tile.along is None or self.tile.along.strides[row] == 0:
            return self.asm.splat(leaf.dtype, point.width, self._read(leaf.dtype, self.address(row, point.shifts)))
        if not (lanes := self._lanes(row, point)):
            return self._read(kind, self.address(row, point.shifts))
        value = "poison"
        for lane, pointer in enumerate(lanes):
            value = self.asm(
                f"insertelement {kind} {value}, {leaf.dtype} {self._read(leaf.dtype, pointer)}, i32 {lane}"
            )
        return value

    def store(self, row: int, value: str, point: _Point) -> None:
        dtype = self.nest.leaves[row].dtype
        kind = vector(dtype, point.width)
        writes = [
            (dtype, self.asm(f"extractelement {kind} {value}, i32 {lane}"), pointer)
            for lane, pointer in enumerate(self._lanes(row, point))
        ]
        for own, part, pointer in writes or [(kind, value, self.address(row, point.shifts))]:
            self.asm.lines.append(f"store {own} {part}, ptr {pointer}, align 1")

    def value(self, x: Expr, point: _Point) -> str:
        if x not in point.values:
            point.values[x] = self._compute(x, point)
        return point.values[x]

    def _compute(self, x: Expr, point: _Point) -> str:
        if isinstance(x, Literal):
            return literal(x.dtype, point.width, x.value)
        if isinstance(x, Load):
            return self.load(x, point)
        assert isinstance(x, Apply)
        if behind := integers(x):
            return self.value(restored(*behind), point)
        if x.op == "add" and x.dtype == FLOAT:
            return self._sum(x.args, point)
        args = [self.value(one, point) for one in x.args]
        return self.asm.arithmetic(x.op, x.args[0].dtype, x.dtype, point.width, args)

    def _sum(self, terms: Sequence[Expr], point: _Point) -> str:
        """Fused here and not by LLVM, so that two tiles that overlap write the same bits."""
        terms = [restored(*behind) if (behind := integers(term)) else term for term in terms]
        first, second = sorted(terms, key=lambda term: not is_op(term, "mul"))
        op, args = (
            ("fma", [*first.args, second]) if isinstance(first, Apply) and is_op(first, "mul") else ("add", terms)
        )
        return self.asm.arithmetic(op, FLOAT, FLOAT, point.width, [self.value(one, point) for one in args])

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

    def _shifts(self, line: int, tap: int = 0) -> dict[Loop, int]:
        return {loop: shift for loop, shift in ((self.tile.across, line), (self.taps, tap)) if loop}

    def reduce(self, x: Reduce) -> list[str]:
        """For each row of the tile."""
        tile, asm, op = self.tile, self.asm, x.op if x.op in ("max", "min") else "add"
        running = Literal(x.dtype, x.args[0].shape, 0)
        renewed = Apply(x.dtype, running.shape, op, (running, x.args[0]))

        def step(totals: list[str]) -> list[str]:
            # In the order of the inputs, so that each is done with before the next is loaded.
            for line, tap in sorted(product(range(tile.height), range(self.taps.size if self.taps else 1)), key=sum):
                point = _Point(self._shifts(line, tap), tile.width, {running: totals[line]})
                if x.op == op:
                    totals[line] = self.value(renewed, point)
                else:
                    totals[line] = asm.products(x.op, tile.width, totals[line], *(self.value(a, point) for a in x.args))
            return totals

        lowest, highest = (0, 255) if x.dtype == BYTE else (-math.inf, math.inf)
        start = literal(x.dtype, tile.width, {"add": 0, "max": lowest, "min": highest}[op])
        loops = [loop for loop in self.nest.folded if loop is not self.taps]
        totals = self.inside(loops, step, vector(x.dtype, tile.width), [start] * tile.height)
        if tile.along and tile.along.folded:
            return [asm.across_lanes(op, x.dtype, tile.width, total) for total in totals]
        return totals

    def one_tile(self, _: list[str]) -> list[str]:
        totals: dict[Expr, list[str]] = {x: self.reduce(x) for x in self.nest.reductions}
        width = 1 if self.tile.along and self.tile.along.folded else self.tile.width
        for line in range(self.tile.height):
            point = _Point(self._shifts(line), width, {x: own[line] for x, own in totals.items()})
            for row, (_target, x) in enumerate(self.nest.stores):
                self.store(row, self.value(x, point), point)
        return []


def _write_nest(nest: Nest) -> Kernel:
    nest.in_panels()
    writer, tile = _Writer(nest), nest.tile
    inner, outer = [loop for loop in nest.free if tile.blocks(loop) > 1], list(nest.pinned)
    while inner and not nest.pinned and math.prod(map(tile.blocks, outer)) < MIN_TASKS:
        outer.append(inner.pop(0))

    def task(index: str, _: list[str]) -> list[str]:
        for loop in reversed(outer):
            writer.enter(loop, index if loop is outer[0] else writer.asm(f"urem i64 {index}, {tile.blocks(loop)}"))
            index = writer.asm(f"udiv i64 {index}, {tile.blocks(loop)}")
        return writer.inside(inner, writer.one_tile)

    writer.asm.count("%first", "%end", task)
    tasks = math.prod(map(tile.blocks, outer))
    return Kernel("\n".join(writer.asm.lines), writer.asm.declarations, writer.operands, tasks, nest.cycles)


def _write_chain(chain: Chain, cpu: Cpu) -> Kernel:
    asm, stages = Assembler(cpu), list(map(_write_nest, chain.stages))

    def piece(index: str, _: list[str]) -> list[str]:
        before = 0
        for stage in stages:
            tasks = stage.tasks // chain.pieces
            first, own = asm(f"mul i64 {index}, {tasks}"), asm(f"getelementptr ptr, ptr %operands, i64 {before}")
            asm.lines.append(f"call void {stage.name}(ptr {own}, i64 {first}, i64 {asm(f'add i64 {first}, {tasks}')})")
            before += len(stage.operands)
        return []

    asm.count("%first", "%end", piece)
    operands = [one for stage in stages for one in stage.operands]
    return Kernel("\n".join(asm.lines), asm.declarations, operands, chain.pieces, chain.cycles, stages)


def write_kernel(work: Nest | Chain, cpu: Cpu) -> Kernel:
    return _write_nest(work) if isinstance(work, Nest) else _write_chain(work, cpu)

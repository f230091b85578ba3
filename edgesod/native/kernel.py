"""A nest of loops as a function of its leaves' addresses and a range of tasks."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial, reduce
from itertools import product

from edgesod.native.assembler import Assembler, literal, vector
from edgesod.native.cursor import Cursor, Point
from edgesod.native.expressions import BYTE, FLOAT, WORD, Apply, Buffer, Expr, Literal, Load, Reduce, is_op
from edgesod.native.loops import Chain, Loop, Nest
from edgesod.native.rounding import bound, integers, restored

#: The outer loops are counted through as one until they give this many tasks to share among threads.
MIN_TASKS = 48
#: With fewer tasks in a panel, reading its weights twice costs more than fetching pixels from another core.
MIN_HALVED = 20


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


class _Writer(Cursor):
    def value(self, x: Expr, point: Point) -> str:
        if x not in point.values:
            point.values[x] = self._compute(x, point)
        return point.values[x]

    def _compute(self, x: Expr, point: Point) -> str:
        if isinstance(x, Literal):
            return literal(x.dtype, point.width, x.value)
        if isinstance(x, Load):
            return self.load(x, point)
        assert isinstance(x, Apply)
        if behind := integers(x):
            return self.value(restored(*behind), point)
        if x.op == "add" and x.dtype == FLOAT:
            return self._sum(x.args, point)
        if x.op == "lookup":
            return self.asm.look_up(point.width, self.value(x.args[0], point), self.table(x.args[1]))
        if x.op == "fetch":
            return self.fetch(x.args[0], x.args[1], point)
        args = [self.value(one, point) for one in x.args]
        if x.op == "saturate":
            return self.asm.saturate(point.width, args[0], bounded=bound(x.args[0]) < 2**30)
        return self.asm.arithmetic(x.op, x.args[0].dtype, x.dtype, point.width, args)

    def _sum(self, terms: Sequence[Expr], point: Point) -> str:
        """Fused here and not by LLVM, so that two tiles that overlap write the same bits."""
        terms = [restored(*behind) if (behind := integers(term)) else term for term in terms]
        first, second = sorted(terms, key=lambda term: not is_op(term, "mul"))
        op, args = (
            ("fma", [*first.args, second]) if isinstance(first, Apply) and is_op(first, "mul") else ("add", terms)
        )
        return self.asm.arithmetic(op, FLOAT, FLOAT, point.width, [self.value(one, point) for one in args])

    def _runs(self, x: Reduce) -> list[str]:
        """In the longest runs that are safe for the whole tile."""
        (inputs, weights, offsets, start, caution), tile, asm = x.args, self.tile, self.asm
        (*outer, halves, steps), kind = self.nest.folded, vector(WORD, tile.width)
        zeros, ones = ([literal(WORD, tile.width, word)] * tile.height for word in (0, 0x10001))

        def rows(leaf: Expr, half: int = 0) -> Iterator[str]:
            """Each is loaded only when its turn comes, since no register is to spare."""
            for line in range(tile.height):
                yield self.value(leaf, Point({**self.shifts(line), halves: half}, tile.width, {}))

        def step(op: str, totals: list[str]) -> list[str]:
            return list(map(partial(asm.products, op, tile.width), totals, rows(inputs), rows(weights)))

        def run(loops: list[Loop], totals: list[str]) -> list[str]:
            sums = list(rows(offsets))
            if halves in loops:
                sums = list(map(partial(asm.add_halves, tile.width), sums, rows(offsets, 1)))
            sums = self.inside(loops, partial(step, "runs"), kind, sums)
            return list(map(partial(asm.products, "shorts", tile.width), totals, sums, ones))

        def shorter() -> list[str]:
            return asm.either(
                asm(f"fcmp olt float {level}, 2.0"),
                kind,
                lambda: self.inside([*outer, halves], partial(run, [steps]), kind, zeros),
                lambda: self.inside(self.nest.folded, partial(step, "bytes"), kind, list(rows(start))),
            )

        level, long = self._largest(caution), partial(self.inside, outer, partial(run, [halves, steps]), kind, zeros)
        return asm.either(asm(f"fcmp olt float {level}, 1.0"), kind, long, shorter)

    def _largest(self, leaf: Expr) -> str:
        """Of a leaf's floats anywhere in the tile."""
        assert isinstance(leaf, Load)
        along = self.tile.along
        width = self.tile.width if along and along.strides[self.rows[leaf]] != 0 else 1
        rows = (self.load(leaf, Point(self.shifts(line), width, {})) for line in range(self.tile.height))
        most = reduce(lambda *pair: self.asm.arithmetic("max", FLOAT, FLOAT, width, pair), rows)
        return self.asm.across_lanes("max", FLOAT, width, most) if width > 1 else most

    def reduce(self, x: Reduce) -> list[str]:
        """For each row of the tile."""
        if x.op == "runs":
            return self._runs(x)
        tile, asm, op = self.tile, self.asm, x.op if x.op in ("max", "min") else "add"
        running = Literal(x.dtype, x.args[0].shape, 0)
        renewed = Apply(x.dtype, running.shape, op, (running, x.args[0]))

        def step(totals: list[str]) -> list[str]:
            # In the order of the inputs, so that each is done with before the next is loaded.
            for line, tap in sorted(product(range(tile.height), range(self.taps.size if self.taps else 1)), key=sum):
                point = Point(self.shifts(line, tap), tile.width, {running: totals[line]})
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
        self.prefetch()
        totals: dict[Expr, list[str]] = {x: self.reduce(x) for x in self.nest.reductions}
        width = 1 if self.tile.along and self.tile.along.folded else self.tile.width
        for line in range(self.tile.height):
            point = Point(self.shifts(line), width, {x: own[line] for x, own in totals.items()})
            for row, (_target, x) in enumerate(self.nest.stores):
                self.store(row, self.value(x, point), point)
        return []


def _by_halves(asm: Assembler, index: str, panels: int, each: int) -> str:
    """The task whose turn it is, if all panels serve the first half of the pixels before any serves the second.

    Other kernels share out their pixels, so a thread then finds its own in its cache.
    """
    first = each // 2
    early = asm(f"icmp ult i64 {index}, {panels * first}")
    passed, start, size = (
        asm(f"select i1 {early}, i64 {one}, i64 {other}")
        for one, other in ((0, panels * first), (0, first), (first, each - first))
    )
    panel, step = (asm(f"{op} i64 {asm(f'sub i64 {index}, {passed}')}, {size}") for op in ("udiv", "urem"))
    return asm(f"add i64 {asm(f'mul i64 {panel}, {each}')}, {asm(f'add i64 {start}, {step}')}")


def _write_nest(nest: Nest) -> Kernel:
    has_panels = nest.in_panels() and not nest.pinned
    writer, tile = _Writer(nest), nest.tile
    inner, outer = [loop for loop in nest.free if tile.blocks(loop) > 1], list(nest.pinned)
    while inner and not nest.pinned and math.prod(map(tile.blocks, outer)) < MIN_TASKS:
        outer.append(inner.pop(0))
    tasks = math.prod(map(tile.blocks, outer))

    def task(index: str, _: list[str]) -> list[str]:
        if has_panels and (each := tasks // outer[0].size) >= MIN_HALVED:
            index = _by_halves(writer.asm, index, outer[0].size, each)
        for loop in reversed(outer):
            writer.enter(loop, index if loop is outer[0] else writer.asm(f"urem i64 {index}, {tile.blocks(loop)}"))
            index = writer.asm(f"udiv i64 {index}, {tile.blocks(loop)}")
        return writer.inside(inner, writer.one_tile)

    writer.asm.count("%first", "%end", task)
    return Kernel("\n".join(writer.asm.lines), writer.asm.declarations, writer.operands, tasks, nest.cycles)


def _write_chain(chain: Chain) -> Kernel:
    asm, stages = Assembler(), list(map(_write_nest, chain.stages))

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


def write_kernel(work: Nest | Chain) -> Kernel:
    return _write_nest(work) if isinstance(work, Nest) else _write_chain(work)

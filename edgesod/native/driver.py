"""The function that runs a range of the kernels in order, on any number of threads.

The caller's thread leads. It announces each kernel that is worth sharing, and every thread that is there takes pieces:
first from its own share, so that it finds its rows in its own cache, and then from the others'. Nobody waits for a
thread that holds no piece, so one that comes late or never costs nothing. runtime/native_backend.py has the other side.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from edgesod.native.assembler import Assembler
from edgesod.runtime.executable import ENTRY, FINISHED, LINE

#: In estimated cycles. Handing a piece to another core takes about a tenth of this.
PIECE = 5000
MAX_PIECES = 32
#: A waiting thread gives its core away after this many looks, in case the one that it waits for needs it.
PATIENCE = 1000
_STEP = "{ptr, i64, i64, i64}"
_ARGUMENTS = "ptr %operands, ptr %state, i64 %thread, i64 %threads, i64 %first, i64 %end"


@dataclass(frozen=True)
class Step:
    function: str
    #: The index of its first operand.
    operands: int
    tasks: int
    cycles: float

    @property
    def pieces(self) -> int:
        return max(min(self.tasks, int(self.cycles // PIECE)), 1)


class _Driver:
    def __init__(self) -> None:
        self.asm = Assembler()

    def field(self, step: str, index: int) -> str:
        entry = self.asm(f"getelementptr {_STEP}, ptr @steps, i64 {step}, i32 {index}")
        return self.asm(f"load {'i64' if index else 'ptr'}, ptr {entry}")

    def run(self, step: str, first: str, end: str) -> None:
        operands = self.asm(f"getelementptr ptr, ptr %operands, i64 {self.field(step, 1)}")
        self.asm.lines.append(f"call void {self.field(step, 0)}(ptr {operands}, i64 {first}, i64 {end})")

    def bounds(self, index: str, total: str, parts: str) -> list[str]:
        """Where one of several equal parts begins and ends."""
        ends = (self.asm(f"mul i64 {one}, {total}") for one in (index, self.asm(f"add i64 {index}, 1")))
        return [self.asm(f"udiv i64 {end}, {parts}") for end in ends]

    def pieces(self, step: str) -> str:
        """As many for each thread, or else one for each task."""
        asm = self.asm
        each = asm(f"udiv i64 {asm(f'add i64 {self.field(step, 3)}, %threads')}, %threads")
        total = asm(f"mul i64 {asm.function('umin', 'i64', 1, each, str(MAX_PIECES))}, %threads")
        return asm.function("umin", "i64", 1, total, self.field(step, 2))

    def counters(self, step: str, owner: str) -> list[str]:
        """How many pieces of a thread's share are taken, and how many are done."""
        passed = self.asm(f"sub i64 {step}, %first")
        line = self.asm(f"add i64 {self.asm(f'mul i64 {passed}, %threads')}, {owner}")
        return [self.asm(f"getelementptr [{LINE} x i64], ptr %state, i64 {line}, i64 {LINE + at}") for at in (0, 1)]

    def share(self, step: str) -> None:
        asm, pieces = self.asm, self.pieces(step)

        def from_one(turn: str, _: list[str]) -> list[str]:
            owner = asm(f"urem i64 {asm(f'add i64 %thread, {turn}')}, %threads")
            (first, end), (taken, done) = self.bounds(owner, pieces, "%threads"), self.counters(step, owner)

            def take(_: list[str]) -> list[str]:
                piece = asm(f"add i64 {first}, {asm.anew(f'atomicrmw add ptr {taken}, i64 1 monotonic')}")

                def work() -> None:
                    self.run(step, *self.bounds(piece, self.field(step, 2), pieces))
                    asm.anew(f"atomicrmw add ptr {done}, i64 1 release")

                asm.when(left := asm(f"icmp ult i64 {piece}, {end}"), work)
                return [left]

            return asm.repeat(take)

        asm.count("0", "%threads", from_one)

    def wait(self, counter: str, test: str, value: str) -> str:
        """While the counter compares so with the value. Returns the counter."""
        asm = self.asm

        def look(carried: list[str]) -> list[str]:
            seen = asm.anew(f"load atomic i64, ptr {counter} acquire, align 8")
            waiting, weary = asm(f"icmp {test} i64 {seen}, {value}"), asm(f"icmp ugt i64 {carried[0]}, {PATIENCE}")
            asm.when(waiting, lambda: asm.lines.append("call void @llvm.x86.sse2.pause()"))
            asm.when(asm(f"and i1 {waiting}, {weary}"), lambda: asm.anew("call i32 @sched_yield()"))
            return [waiting, asm(f"add i64 {carried[0]}, 1"), seen]

        return asm.repeat(look, [("i64", "0"), ("i64", "0")])[1]

    def lead(self, step: str, _: list[str]) -> list[str]:
        asm = self.asm

        def await_one(owner: str, _: list[str]) -> list[str]:
            first, end = self.bounds(owner, self.pieces(step), "%threads")
            self.wait(self.counters(step, owner)[1], "ne", asm(f"sub i64 {end}, {first}"))
            return []

        def together() -> None:
            asm.lines.append(f"store atomic i64 {asm(f'add i64 {step}, 1')}, ptr %state release, align 8")
            self.share(step)
            asm.count("0", "%threads", await_one)

        hands = asm.function("umin", "i64", 1, "%threads", self.field(step, 3))
        asm.when(asm(f"icmp eq i64 {hands}, 1"), lambda: self.run(step, "0", self.field(step, 2)))
        asm.when(asm(f"icmp ne i64 {hands}, 1"), together)
        return []

    def follow(self, last: list[str]) -> list[str]:
        announced = self.wait("%state", "eq", last[0])
        going = self.asm(f"icmp ne i64 {announced}, {FINISHED}")
        self.asm.when(going, lambda: self.share(self.asm(f"sub i64 {announced}, 1")))
        return [going, announced]


def write_driver(steps: Sequence[Step]) -> tuple[str, set[str]]:
    """Its text, and what that needs declared."""
    asm = (driver := _Driver()).asm

    def leader() -> None:
        asm.count("%first", "%end", driver.lead)
        asm.lines.append(f"store atomic i64 {FINISHED}, ptr %state release, align 8")

    asm.when(asm("icmp eq i64 %thread, 0"), leader)
    asm.when(asm("icmp ne i64 %thread, 0"), lambda: asm.repeat(driver.follow, [("i64", "0")]))
    rows = (f"{_STEP} {{ptr {one.function}, i64 {one.operands}, i64 {one.tasks}, i64 {one.pieces}}}" for one in steps)
    table = f"@steps = private constant [{len(steps)} x {_STEP}] [{', '.join(rows)}]"
    text = "\n".join([table, f"define void @{ENTRY}({_ARGUMENTS}) #0 {{", *asm.lines, "ret void", "}"])
    return text, {*asm.declarations, "declare void @llvm.x86.sse2.pause()", "declare i32 @sched_yield()"}

"""One function's text in LLVM's language: its instructions, branches and loops."""

import struct
from collections.abc import Callable, Sequence

import numpy as np

from edgesod.native.expressions import FLOAT

_SUFFIXES = {FLOAT: "f32"}


def vector(dtype: str, width: int) -> str:
    return dtype if width == 1 else f"<{width} x {dtype}>"


def literal(dtype: str, width: int, value: float) -> str:
    text = f"0x{struct.pack('>d', np.float32(value)).hex()}" if dtype == FLOAT else str(int(value))
    return text if width == 1 else f"splat ({dtype} {text})"


class Assembler:
    """`asm(instruction)` gives its result's name. One that was already written, and is still in reach, is reused."""

    def __init__(self) -> None:
        self.lines, self.declarations = ["start:"], set[str]()
        self._block, self._known = "start", dict[str, str]()

    def __call__(self, instruction: str) -> str:
        if instruction not in self._known:
            self._known[instruction] = self.anew(instruction)
        return self._known[instruction]

    def anew(self, instruction: str) -> str:
        """For one whose result may differ each time."""
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def _begin(self, branch: str, label: str) -> None:
        self.lines += [branch, f"{label}:"]
        self._block = label

    def when(self, condition: str, body: Callable[[], object]) -> None:
        label, known = f"when{len(self.lines)}", dict(self._known)
        self._begin(f"br i1 {condition}, label %{label}, label %{label}.end", label)
        body()
        self._begin(f"br label %{label}.end", f"{label}.end")
        self._known = known

    def either(self, condition: str, kind: str, *bodies: Callable[[], list[str]]) -> list[str]:
        """The values, all of that kind, of the first body if the condition holds, and else of the second."""
        label, known, ends = f"either{len(self.lines)}", self._known, []
        branch = f"br i1 {condition}, label %{label}.0, label %{label}.1"
        for number, body in enumerate(bodies):
            self._known = dict(known)
            self._begin(branch, f"{label}.{number}")
            ends.append([f"[{value}, %{self._block}]" for value in body()])
            branch = f"br label %{label}"
        self._begin(branch, label)
        self._known = known
        return [self.anew(f"phi {kind} {', '.join(pair)}") for pair in zip(*ends, strict=True)]

    def repeat(self, body: Callable[[list[str]], list[str]], carried: Sequence[tuple[str, str]] = ()) -> list[str]:
        """`body` takes the `carried` values, each a type and a start. It gives whether to go on, then their next."""
        label, before, known = f"loop{len(self.lines)}", self._block, dict(self._known)
        self._begin(f"br label %{label}", label)
        head, names = len(self.lines), [f"%{label}.{number}" for number in range(len(carried))]
        self.lines += [""] * len(carried)
        again, *renewed = body(list(names))
        for number, ((kind, start), name, new) in enumerate(zip(carried, names, renewed, strict=True)):
            self.lines[head + number] = f"{name} = phi {kind} [{start}, %{before}], [{new}, %{self._block}]"
        self._begin(f"br i1 {again}, label %{label}, label %{label}.end", f"{label}.end")
        self._known = known
        return renewed

    def count(
        self, first: str, end: str, body: Callable[[str, list[str]], list[str]], carried: Sequence[tuple[str, str]] = ()
    ) -> list[str]:
        """At least once. `body` takes the index and the carried values, and renews those."""

        def once(values: list[str]) -> list[str]:
            renewed, following = body(values[0], values[1:]), self(f"add nuw nsw i64 {values[0]}, 1")
            return [self(f"icmp ne i64 {following}, {end}"), following, *renewed]

        return self.repeat(once, [("i64", first), *carried])[1:]

    def call(self, name: str, result: str, *args: tuple[str, str]) -> str:
        self.declarations.add(f"declare {result} @llvm.{name}({', '.join(kind for kind, _ in args)})")
        return self(f"call {result} @llvm.{name}({', '.join(map(' '.join, args))})")

    def prefetch(self, pointer: str) -> None:
        """Data, for reading, into every cache. Any address is harmless."""
        self.declarations.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.lines.append(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 3, i32 1)")

    def function(self, name: str, dtype: str, width: int, *args: str) -> str:
        """One of LLVM's own, whose arguments and result have one type."""
        kind, suffix = vector(dtype, width), ("" if width == 1 else f"v{width}") + _SUFFIXES.get(dtype, dtype)
        return self.call(f"{name}.{suffix}", kind, *((kind, one) for one in args))

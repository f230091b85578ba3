"""Arithmetic on vectors of any width, in x86's own instructions where LLVM would not find them."""

from collections.abc import Callable, Sequence

from edgesod.native.assembler import Assembler, literal, vector
from edgesod.native.expressions import BYTE, FLOAT, SHORT, WORD
from edgesod.runtime.executable import Cpu

_ON_FLOATS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_ON_INTEGERS = {op: op for op in ("add", "sub", "mul", "and", "or")} | {"shift": "shl", "shift down": "ashr"}
_COMPARISONS = {"less": "olt", "at most": "ole", "equal": "oeq"}


class VectorAssembler(Assembler):
    def __init__(self, cpu: Cpu) -> None:
        super().__init__()
        self.cpu = cpu

    def shuffle(self, dtype: str, width: int, first: str, lanes: Sequence[int], second: str = "poison") -> str:
        kind, mask = vector(dtype, width), ", ".join(f"i32 {lane}" for lane in lanes)
        return self(f"shufflevector {kind} {first}, {kind} {second}, <{len(lanes)} x i32> <{mask}>")

    def splat(self, dtype: str, width: int, value: str) -> str:
        if width == 1:
            return value
        first = self(f"insertelement {vector(dtype, width)} poison, {dtype} {value}, i32 0")
        return self.shuffle(dtype, width, first, [0] * width)

    def _by_register(self, dtype: str, width: int, args: Sequence[str], work: Callable[..., str]) -> str:
        """Words from `work(lanes, *args)`, which takes vectors as long as a register, or a half or a quarter of one."""
        if width == 1:
            whole = self._by_register(dtype, 4, [self.splat(dtype, 4, one) for one in args], work)
            return self(f"extractelement <4 x i32> {whole}, i32 0")
        if width == 2:
            whole = self._by_register(dtype, 4, [self.shuffle(dtype, 2, one, [0, 1, 0, 1]) for one in args], work)
            return self.shuffle(WORD, 4, whole, [0, 1])
        if width <= self.cpu.lanes:
            return work(width, *args)
        half = width // 2
        low, high = (
            self._by_register(
                dtype, half, [self.shuffle(dtype, width, one, range(at, at + half)) for one in args], work
            )
            for at in (0, half)
        )
        return self.shuffle(WORD, half, low, range(width), high)

    def _rounded(self, lanes: int, x: str) -> str:
        kind, words = (vector(FLOAT, lanes), x), vector(WORD, lanes)
        if lanes == 16:  # in every lane, and by the current rounding mode
            return self.call("x86.avx512.mask.cvtps2dq.512", words, kind, (words, "poison"), (SHORT, "-1"), (WORD, "4"))
        return self.call({4: "x86.sse2.cvtps2dq", 8: "x86.avx.cvt.ps2dq.256"}[lanes], words, kind)

    def _packed(self, width: int, words: str) -> str:
        """AVX2 packs each half of a register by itself. LLVM would restore the order after each step."""
        parts = [("<8 x i32>", self.shuffle(WORD, width, words, range(at, at + 8))) for at in range(0, width, 8)]
        shorts = [self.call("x86.avx2.packssdw", "<16 x i16>", *parts[at : at + 2]) for at in range(0, len(parts), 2)]
        if width == 16:
            shorts = [self.shuffle(SHORT, 16, shorts[0], range(at, at + 8)) for at in (0, 8)]
        name = "sse2.packuswb.128" if width == 16 else "avx2.packuswb"
        packed = self.call(f"x86.{name}", vector(BYTE, width), *((vector(SHORT, width // 2), one) for one in shorts))
        order = [at % 4 + at // 8 * 4 + at // 4 % 2 * width // 2 for at in range(width)]
        return self.shuffle(BYTE, width, packed, order)

    def saturate(self, width: int, x: str, bounded: bool) -> str:
        """A float too large for a word would turn into the lowest one. Unless `bounded`, it is capped first."""
        below = x if bounded else self.arithmetic("min", FLOAT, FLOAT, width, [x, literal(FLOAT, width, 255)])
        words = self._by_register(FLOAT, width, [below], self._rounded)
        if self.cpu.lanes == 8 and width >= 16:
            return self._packed(width, words)
        for name, bound in (("smax", 0), ("smin", 255)):  # as a pair, they become one packing instruction
            words = self.function(name, WORD, width, words, literal(WORD, width, bound))
        return self(f"trunc {vector(WORD, width)} {words} to {vector(BYTE, width)}")

    def products(self, op: str, width: int, total: str, inputs: str, weights: str) -> str:
        """`total` plus the products of the "bytes" or "shorts" in each pair of words. Only input bytes are unsigned.

        Without VNNI, two neighbouring products of bytes must add up within 16 bits. "runs" adds those pairs to the
        halves of `total`.
        """

        def work(lanes: int, total: str, *factors: str) -> str:
            words, shorts = vector(WORD, lanes), vector(SHORT, 2 * lanes)
            kind = shorts if op == "shorts" else vector(BYTE, 4 * lanes)
            args = [(kind, self(f"bitcast {words} {one} to {kind}")) for one in factors]
            if self.cpu.vnni and op == "bytes":
                return self.call(f"x86.avx512.vpdpbusd.{32 * lanes}", words, (words, total), *args)
            of_bytes, of_shorts = {
                4: ("ssse3.pmadd.ub.sw.128", "sse2.pmadd.wd"),
                8: ("avx2.pmadd.ub.sw", "avx2.pmadd.wd"),
                16: ("avx512.pmaddubs.w.512", "avx512.pmaddw.d.512"),
            }[lanes]
            if op == "runs":
                pairs = self(f"bitcast {shorts} {self.call(f'x86.{of_bytes}', shorts, *args)} to {words}")
                return self.add_halves(lanes, total, pairs)
            if op == "bytes":
                args = [(shorts, self.call(f"x86.{of_bytes}", shorts, *args)), (shorts, literal(SHORT, 2 * lanes, 1))]
            return self(f"add {words} {total}, {self.call(f'x86.{of_shorts}', words, *args)}")

        return self._by_register(WORD, width, [total, inputs, weights], work)

    def add_halves(self, width: int, *args: str) -> str:
        """Of two vectors of words, with no carry from one half into the other."""
        words, shorts = vector(WORD, width), vector(SHORT, 2 * width)
        first, second = (self(f"bitcast {words} {one} to {shorts}") for one in args)
        return self(f"bitcast {shorts} {self(f'add {shorts} {first}, {second}')} to {words}")

    def _squares(self, width: int, pairs: str, zeros: str) -> str:
        """For the two bytes of each short, the sum of their squared distances from a zero point."""
        words, shorts, octets = vector(WORD, width), vector(SHORT, 2 * width), vector(BYTE, 2 * width)
        wide = self(f"zext {octets} {self(f'bitcast {vector(SHORT, width)} {pairs} to {octets}')} to {shorts}")
        both = self.shuffle(SHORT, width, zeros, [0] * 2 * width) if width > 1 else self.splat(SHORT, 2, zeros)
        centred = self(f"bitcast {shorts} {self(f'sub {shorts} {wide}, {both}')} to {words}")
        return self.products("shorts", width, literal(WORD, width, 0), centred, centred)

    def look_up(self, width: int, x: str, rows: Sequence[str]) -> str:
        """Bytes in a table as lookup.py lays it out. A shuffle reads one row, and gives zero for a negative index."""
        if width == 1:
            return self(f"extractelement <32 x i8> {self.look_up(32, self.splat(BYTE, 32, x), rows)}, i32 0")
        if width > 32:
            low, high = (self.shuffle(BYTE, width, x, range(at, at + width // 2)) for at in (0, width // 2))
            low, high = (self.look_up(width // 2, part, rows) for part in (low, high))
            return self.shuffle(BYTE, width // 2, low, range(width), high)
        kind, x = vector(BYTE, 32), self.shuffle(BYTE, width, x, [lane % width for lane in range(32)])
        index, halves = self(f"and {kind} {x}, splat (i8 127)"), ["zeroinitializer"] * 2
        for pair in zip(rows[:8], rows[8:], strict=True):
            for half, row in enumerate(pair):
                twice = self.shuffle(BYTE, 16, row, [*range(16)] * 2)
                found = self.call("x86.avx2.pshuf.b", kind, (kind, twice), (kind, index))
                halves[half] = self(f"add {kind} {halves[half]}, {found}")
            index = self(f"sub {kind} {index}, splat (i8 16)")
        upper = self(f"icmp slt {kind} {x}, zeroinitializer")
        chosen = self(f"select <32 x i1> {upper}, {kind} {halves[1]}, {kind} {halves[0]}")
        return self.shuffle(BYTE, 32, chosen, range(width))

    def across_lanes(self, op: str, dtype: str, width: int, x: str) -> str:
        """The vector's lanes folded into one value, by halves."""
        while width > 2:
            low, high = (self.shuffle(dtype, width, x, range(at, at + width // 2)) for at in (0, width // 2))
            x = self.arithmetic(op, dtype, dtype, width := width // 2, [low, high])
        pair = [self(f"extractelement {vector(dtype, 2)} {x}, i32 {lane}") for lane in (0, 1)]
        return self.arithmetic(op, dtype, dtype, 1, pair)

    def arithmetic(self, op: str, source: str, dtype: str, width: int, args: Sequence[str]) -> str:
        """`source` is the type of the first argument, and `dtype` the result's."""
        before, after, truth = vector(source, width), vector(dtype, width), vector("i1", width)
        plain = _ON_FLOATS if dtype == FLOAT else _ON_INTEGERS

        def select(test: str, left: str, right: str, chosen: str, other: str) -> str:
            holds = self(f"fcmp {test} {before} {left}, {right}")
            return self(f"select {truth} {holds}, {after} {chosen}, {after} {other}")

        if op in plain:
            return self(f"{plain[op]} {after} {args[0]}, {args[1]}")
        if op in ("max", "min"):
            if dtype == BYTE:
                return self.function(f"u{op}", dtype, width, *args)
            # A first NaN stays. Only in this form does LLVM take one instruction where the second is zero.
            return select("uge" if op == "max" else "ule", args[0], args[1], args[0], args[1])
        if op in _COMPARISONS:
            return select(_COMPARISONS[op], args[0], args[1], literal(FLOAT, width, 1), literal(FLOAT, width, 0))
        if op == "where":
            return select("one", args[0], literal(FLOAT, width, 0), args[1], args[2])
        if op == "squares":
            return self._squares(width, *args)
        if op in ("bits", "convert"):
            how = "bitcast" if op == "bits" else "zext" if dtype != FLOAT else "uitofp" if source == BYTE else "sitofp"
            return self(f"{how} {before} {args[0]} to {after}")
        return self.function(op, dtype, width, *args)

"""Split long transforms into short ones, for graphs in which a transform is a product with its n×n matrix.

For n = a·b, with j = b·j₁ + j₂ and k = k₁ + a·k₂ (Cooley and Tukey):

    X(k) = Σ_j₂ ω_b^(j₂·k₂) · ω_n^(j₂·k₁) · Σ_j₁ ω_a^(j₁·k₁) · x(j)

That is a + b products per element in place of n. A length with no such factors becomes a circular convolution of a
length that has them, by j·k = (j² + k² − (k − j)²) / 2 (Bluestein).
"""

import math
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.graph import DOMAIN, Builder, attributes_of, ints, operand, shape, tidy, typed
from edgesod.ops import fft

#: Up to this length, one large product is quicker than two thin ones and the copies between them.
LONGEST = 256
#: Up to this length, it is also quicker than the convolution.
LONGEST_PRIME = 1024

#: The real part and, unless it is zero, the imaginary part.
Parts = list[ir.Value]


class _Factoring:
    def __init__(self, op: Builder) -> None:
        self.op = op

    def _typed(self, value: ir.Value, sides: tuple[int, ...], like: ir.Value) -> ir.Value:
        assert like.dtype is not None
        return typed(value, sides, like.dtype)

    def view(self, parts: Parts, last: int, *sides: int) -> Parts:
        """With `sides` in place of the last `last` axes."""
        new = (*shape(parts[0])[:-last], *sides)
        return [self._typed(self.op("Reshape", part, ints(*new)), new, part) for part in parts]

    def swap(self, parts: Parts) -> Parts:
        *leading, rows, columns = shape(parts[0])
        order = [*range(len(leading)), len(leading) + 1, len(leading)]
        return [self._typed(self.op("Transpose", part, perm=order), (*leading, columns, rows), part) for part in parts]

    def times(self, parts: Parts, factors: NDArray[Any]) -> Parts:
        op, (cos, sin) = self.op, (self.op.value(x.astype(np.float32)) for x in (factors.real, factors.imag))
        real, imag = op("Mul", parts[0], cos), op("Mul", parts[0], sin)
        if len(parts) > 1:
            real, imag = op("Sub", real, op("Mul", parts[1], sin)), op("Add", imag, op("Mul", parts[1], cos))
        return [self._typed(value, shape(parts[0]), parts[0]) for value in (real, imag)]

    def pad(self, parts: Parts, length: int) -> Parts:
        *leading, own = shape(parts[0])
        pads = ints(*[0] * (2 * len(leading) + 1), length - own)
        return [self._typed(self.op("Pad", part, pads), (*leading, length), part) for part in parts]

    def transform(self, parts: Parts, inverse: int, scale: float = 1.0) -> Parts:
        """Along the last axis, with both sides of the spectrum."""
        n, sign = shape(parts[0])[-1], 2j * np.pi * (1 if inverse else -1)
        a = _factor(n)
        if not _is_long(n):
            attributes = {"rank": 1, "inverse": inverse, "onesided": 0, "length": n, "scale": scale}
            node = self.op.node(fft.OP_TYPE, parts, attributes, DOMAIN, 2)
            return [self._typed(value, shape(parts[0]), parts[0]) for value in node.outputs]
        if a == 1:
            size, chirp = 1 << (2 * n - 2).bit_length(), np.exp(sign * (np.arange(n) ** 2 % (2 * n)) / (2 * n))
            kernel = np.concatenate([chirp, np.zeros(size - 2 * n + 1), chirp[:0:-1]]).conj()
            spectrum = self.times(self.transform(self.pad(self.times(parts, chirp), size), 0), np.fft.fft(kernel))
            convolved = self.transform(spectrum, 1, scale / size)
            return self.times([self.op.cut(part, -1, slice(n)) for part in convolved], chirp)
        inner = self.transform(self.swap(self.view(parts, 1, a, n // a)), inverse)
        twiddled = self.times(inner, np.exp(sign * np.outer(np.arange(n // a), np.arange(a)) / n))
        return self.view(self.swap(self.transform(self.swap(twiddled), inverse, scale)), 2, n)

    def whole(self, parts: Parts, rank: int, inverse: int, onesided: int, length: int, scale: float) -> Parts:
        def columns(parts: Parts) -> Parts:
            return self.swap(self.transform(self.swap(parts), inverse)) if rank == 2 else parts

        if inverse and onesided:
            weighted = self.times(columns(parts), fft.mirror_counts(length))
            return self.transform(self.pad(weighted, length), 1, scale)[:1]
        parts = self.transform(parts, inverse, scale)
        return columns([self.op.cut(part, -1, slice(length // 2 + 1)) for part in parts] if onesided else parts)


def _factor(n: int) -> int:
    """The greatest divisor that is not above √n."""
    return next(a for a in range(math.isqrt(n), 0, -1) if n % a == 0)


def _is_long(n: int) -> bool:
    return n > (LONGEST if _factor(n) > 1 else LONGEST_PRIME)


def is_factored(node: ir.Node) -> bool:
    rank, length = (node.attributes[key].as_int() for key in ("rank", "length"))
    return any(map(_is_long, (*shape(node.inputs[0])[-rank:-1], length)))


def factor_transforms(model: ir.Model) -> None:
    op = Builder(model.graph)
    for node in [node for node in model.graph if node.op_type == fft.OP_TYPE and is_factored(node)]:
        parts = [operand(node, index) for index in range(len(node.inputs))]
        results = _Factoring(op).whole(parts, **attributes_of(node))
        for old, new in zip(node.outputs, results, strict=True):
            op.replace(old, new)
        tidy(model)

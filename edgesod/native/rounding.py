"""Between floats and the bytes that stand for them."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, reduce

import numpy as np

from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import BYTE, FLOAT, ITEM, Apply, Buffer, Expr, Literal, Load, Reduce, apply, is_op

#: A scale and a zero point.
Grid = tuple[float, int]
#: In steps. A zero point that is worth more comes off first, or it would swamp the other terms.
MAX_SHIFT = 4096


def dequantize(x: Expr, scale: float, zero: int) -> Expr:
    """One step that keeps its grid, so that a layer can read the integers behind it."""
    return Apply(FLOAT, x.shape, "dequantize", (x, Literal(FLOAT, x.shape, scale), Literal(FLOAT, x.shape, zero)))


def integers(x: Expr) -> tuple[Expr, float, int] | None:
    """What `dequantize` made `x` from."""
    match x:
        case Apply(op="dequantize", args=(source, Literal(value=scale), Literal(value=zero))):
            return source, scale, int(zero)
    return None


def restored(source: Expr, scale: float, zero: int) -> Expr:
    """What `dequantize` computes."""
    return (as_float(source) - zero if zero else as_float(source)) * scale


def _is_fixed(x: Expr) -> bool:
    return isinstance(x, Literal) or (isinstance(x, Load) and x.buffer.data is not None)


def _affine(x: Expr, factor: float, shift: float = 0.0) -> Expr:
    """Of a constant."""
    if isinstance(x, Literal):
        return replace(x, value=x.value * factor + shift)
    assert isinstance(x, Load)
    assert x.buffer.data is not None
    return replace(x, buffer=replace(x.buffer, data=x.buffer.data * np.float32(factor) + np.float32(shift)))


def _terms(x: Expr, factor: float) -> Iterator[Expr]:
    """Those of `x` times `factor`, which joins their own constants."""
    if (behind := integers(x)) and abs(behind[2] * behind[1] * factor) < MAX_SHIFT:
        yield as_float(behind[0]) * (behind[1] * factor)
        yield Literal(FLOAT, x.shape, -behind[2] * behind[1] * factor)
    elif isinstance(x, Apply) and is_op(x, "add"):
        yield from (term for part in x.args for term in _terms(part, factor))
    elif isinstance(x, Apply) and is_op(x, "mul") and _is_fixed(x.args[1]):
        yield x.args[0] * _affine(x.args[1], factor)
    else:
        yield _affine(x, factor) if _is_fixed(x) else x * factor


def quantize(x: Expr, scale: float, zero: int) -> Expr:
    if (behind := integers(x)) and behind[1:] == (scale, zero):
        return behind[0]
    terms = list(_terms(x, 1 / scale))
    shift = zero + sum(term.value for term in terms if isinstance(term, Literal))
    # With the constants first, each further term is one fused multiplication.
    rest = sorted((term for term in terms if not isinstance(term, Literal)), key=_is_fixed, reverse=True)
    if rest and _is_fixed(rest[0]):
        start = _affine(rest.pop(0), 1.0, shift)
    else:
        start = rest.pop(0) if rest and not shift else Literal(FLOAT, x.shape, shift)
    return apply("saturate", reduce(lambda total, term: term + total, rest, start), dtype=BYTE)


def bound(x: Expr) -> float:
    """On its magnitude, whatever the image. It is finite where only sums and products of integers lead to it."""

    @cache
    def visit(part: Expr) -> float:
        match part:
            case Literal(value=value):
                return abs(value)
            case Load(buffer=Buffer(data=data)) if data is not None and part.dtype == FLOAT:
                return float(np.abs(data).max())
            case _ if part.dtype != FLOAT:
                return 2.0 ** (8 * ITEM[part.dtype].itemsize)
            case Reduce(op="add", args=(term,)):
                return math.prod(term.shape[len(part.shape) :]) * visit(term)
            case Apply(op="dequantize", args=(_, scale, _)):
                return 255 * visit(scale)
            case Apply(op="mul", args=args):
                return math.prod(map(visit, args))
            case Apply(op="add" | "sub" | "max" | "min" | "convert" | "roundeven", args=args):
                return sum(map(visit, args), 0.5 if part.op == "roundeven" else 0.0)
        return math.inf

    return visit(x)

"""Functions of each element, built from what a vector unit has. The tests bound each one's error."""

import math
from collections.abc import Sequence

import numpy as np

from edgesod.native.expressions import FLOAT, WORD, Apply, Expr, Literal, apply

#: Highest power first: least-squares fits at Chebyshev nodes, and formula 7.1.28 of Abramowitz and Stegun.
_NODES = np.cos(np.linspace(0, np.pi, 200))
_EXP = np.polyfit(0.35 * _NODES, np.expm1(0.35 * _NODES) / (0.35 * _NODES), 4).tolist()
_SINE = np.polyfit((1.6 * _NODES) ** 2, np.sin(1.6 * _NODES) / (1.6 * _NODES), 4).tolist()
_ARC = np.polyfit(_NODES**2, np.arctan(_NODES) / _NODES, 8).tolist()
_ATANH = np.polyfit((0.18 * _NODES) ** 2, np.arctanh(0.18 * _NODES) / (0.18 * _NODES), 3).tolist()
_ERF = (0.0000430638, 0.0002765672, 0.0001520143, 0.0092705272, 0.0422820123, 0.0705230784, 1.0)


def _series(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def clamp(x: Expr, low: Expr | float, high: Expr | float) -> Expr:
    return apply("min", apply("max", x, low), high)


def exp(x: Expr, bounded: bool = False) -> Expr:
    """2ⁿ · exp(r), with x = n ln 2 + r. Added to 1.5 · 2²³, n is rounded and lands in the float's lowest bits.

    Results under about 1e-38 are zero, and those over about 2e38 are infinite. A `bounded` x is under 88.
    """
    x, magic = apply("max", x, -88.0) if bounded else clamp(x, -88.0, 89.0), 1.5 * 2**23 + 127
    shifted = x * (1 / math.log(2)) + magic
    rest = (shifted - magic) * -math.log(2) + x  # fused, so the product is not rounded
    scale = apply("bits", apply("shift", apply("bits", shifted, dtype=WORD), 23), dtype=FLOAT)
    return _series(rest, [*_EXP, 1.0]) * scale


def log(x: Expr) -> Expr:
    """n ln 2 + 2 atanh((m − 1) / (m + 1)), with x = 2ⁿ m and m within √2 of 1. Under 1e-38, it stays near −88."""
    bits = apply("bits", x, dtype=WORD)
    n = apply("shift down", bits - np.float32(math.sqrt(0.5)).view(np.int32).item(), 23)
    m = apply("bits", bits - apply("shift", n, 23), dtype=FLOAT)
    ratio = (m - 1.0) / (m + 1.0)
    result = as_float(n) * math.log(2) + _series(ratio * ratio, [2 * term for term in _ATANH]) * ratio
    result = apply("where", apply("less", x, math.inf), result, x)
    return apply("where", apply("less", 0.0, x), result, apply("where", apply("equal", x, 0.0), -math.inf, math.nan))


def power(x: Expr, exponent: float) -> Expr:
    """By products where the exponent is whole, since only then may `x` be negative."""
    if exponent < 0:
        return apply("div", 1.0, power(x, -exponent))
    if exponent == 0.5:
        return apply("sqrt", x)
    if exponent % 1:
        return exp(log(x) * exponent)
    if exponent < 2:
        return x if exponent else Literal(FLOAT, x.shape, 1.0)
    root = power(x, exponent // 2)
    return root * root * x if exponent % 2 else root * root


def softplus(x: Expr) -> Expr:
    return apply("max", x, 0.0) + log(exp(apply("fabs", x) * -1.0, bounded=True) + 1.0)


def mish(x: Expr) -> Expr:
    """x · tanh(softplus(x)) = x · n / (n + 2), with n = eˣ(eˣ + 2)."""
    grown = exp(apply("min", x, 20.0), bounded=True)
    n = grown * (grown + 2.0)
    return x * (n / (n + 2.0))


def tanh(x: Expr) -> Expr:
    """Near 0 by its series, where the difference from 1 would cancel."""
    near, far = _series(x * x, [2 / 15, -1 / 3, 1.0]) * x, apply("div", -2.0, exp(x * 2.0) + 1.0) + 1.0
    return apply("where", apply("less", x * x, 0.01), near, far)


def sigmoid(x: Expr) -> Expr:
    return apply("div", 1.0, exp(x * -1.0) + 1.0)


def sine(x: Expr, half_turns: float = 0.0) -> Expr:
    """Of x + `half_turns` · π: ±sin(r), where r is what is left beyond the nearest multiple of π."""
    count, coarse = apply("roundeven", x * (1 / math.pi) + half_turns), float(np.float32(math.pi))
    taken = count - half_turns
    rest = clamp(taken * (coarse - math.pi) + (taken * -coarse + x), -2.0, 2.0)
    odd = apply("fabs", apply("roundeven", count * 0.5) * -2.0 + count)
    return _series(rest * rest, _SINE) * rest * (odd * -2.0 + 1.0)


def arctangent(x: Expr) -> Expr:
    """Beyond 1, it is a quarter turn less that of the reciprocal."""
    size = apply("fabs", x)
    small = apply("min", size, apply("div", 1.0, size))
    angle = _series(small * small, _ARC) * small
    return apply("copysign", apply("where", apply("less", 1.0, size), apply("sub", math.pi / 2, angle), angle), x)


def _over_tail(size: Expr, stretch: float = 1.0, gain: float = 1.0) -> Expr:
    """`gain` / (1 − erf(`stretch` · size)), which is a polynomial to the 16th power."""
    series = _series(size, (gain ** (1 / 16) * stretch ** np.arange(len(_ERF))[::-1] * _ERF).tolist())
    return power(series, 16)


def erf(x: Expr) -> Expr:
    return apply("copysign", apply("sub", 1.0, apply("div", 1.0, _over_tail(apply("fabs", x)))), x)


def gelu(x: Expr) -> Expr:
    """max(x, 0), less |x| times the normal distribution's tail beyond it."""
    size = apply("fabs", x)
    return apply("max", x, 0.0) - size / _over_tail(size, math.sqrt(0.5), 2.0)


def as_float(x: Expr) -> Expr:
    if isinstance(x, Apply) and x.op == "saturate":  # never stored, so it need not become a byte
        return apply("roundeven", clamp(x.args[0], 0.0, 255.0))
    return x if x.dtype == FLOAT else apply("convert", x, dtype=FLOAT)


def whole(x: Expr) -> Expr:
    """A whole number from 0 to 2²³ as a word. Added to 2²³, it lands in the float's lowest bits."""
    return apply("shift down", apply("shift", apply("bits", x + 2.0**23, dtype=WORD), 8), 8)

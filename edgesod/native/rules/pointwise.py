"""Operators on each element."""

import math
from collections.abc import Callable
from functools import partial, reduce

import onnx_ir as ir

from edgesod.native import arithmetic, moves
from edgesod.native.arithmetic import exp, gelu, sigmoid, sine
from edgesod.native.expressions import BYTE, FLOAT, Expr, Literal, Reduce, UnsupportedError, apply, walk
from edgesod.native.lookup import tabulated
from edgesod.native.rounding import dequantize, integers, quantize
from edgesod.native.values import Call, Rule, grid_of

MAX_EXPONENT = 16


def _each(function: Callable[..., Expr]) -> Rule:
    """A function of each element. One kernel folds only once, and nothing is computed again to be broadcast."""

    def rule(call: Call) -> Expr:
        args, folds = [], set[Expr]()
        for x in call.operands():
            own = {part for part in walk(x) if isinstance(part, Reduce)}
            if math.prod(x.shape) < math.prod(call.shape) or len(folds | own) > 1:
                x, own = call.program.settle(x), set()
            args.append(moves.spread(x, call.shape))
            folds |= own
        return function(*args)

    return rule


def _times(x: Expr, factor: Expr) -> Expr:
    """Integers stay integers, on another grid."""
    if (behind := integers(x)) and isinstance(factor, Literal):
        return dequantize(behind[0], behind[1] * factor.value, behind[2])
    return x * factor


def _power(x: Expr, exponent: Expr) -> Expr:
    """Past `MAX_EXPONENT`, and for exponents that vary, the C library takes one element at a time."""
    if isinstance(exponent, Literal) and abs(exponent.value) <= MAX_EXPONENT:
        return arithmetic.power(x, exponent.value)
    return apply("pow", x, exponent)


def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "tanh":
        return x * sigmoid((x * x * 0.044715 + 1.0) * x * math.sqrt(8 / math.pi))
    return gelu(x)


def _hard_sigmoid(x: Expr, slope: float = 1 / 6, offset: float = 0.5) -> Expr:
    return apply("min", apply("max", x * slope + offset, 0.0), 1.0)


def _leaky(x: Expr, slope: Expr | float) -> Expr:
    return apply("where", apply("less", x, 0.0), x * slope, x)


def _elu(x: Expr, alpha: float, width: float = 1.0) -> Expr:
    return apply("where", apply("less", x, 0.0), exp(x * (1 / width)) * alpha - alpha, x)


def _is_infinite(call: Call) -> Expr:
    signs = [sign for sign, key in ((1, "detect_positive"), (-1, "detect_negative")) if call.get(key, 1)]
    return sum((apply("equal", call[0], sign * math.inf) for sign in signs), Literal(FLOAT, call.shape, 0.0))


def _clip(call: Call) -> Expr:
    x = call[0]
    for index, op in ((1, "max"), (2, "min")):
        if call.has(index):
            x = apply(op, x, call.array(index).item())
    return x


def _cast(call: Call) -> Expr:
    if call[0].dtype != FLOAT or (kind := call.node.outputs[0].dtype) not in (ir.DataType.FLOAT, ir.DataType.BOOL):
        raise UnsupportedError("a cast to or from integers")
    return call[0] if kind == ir.DataType.FLOAT else apply("sub", 1.0, apply("equal", call[0], 0.0))


def _dequantize(call: Call) -> Expr:
    if call[0].dtype != BYTE or integers(call[0]):
        raise UnsupportedError("activations that are not unsigned bytes")
    return dequantize(call[0], *grid_of(call.node))


_PLAIN = {
    **{"Add": "add", "Sub": "sub", "Div": "div", "And": "mul", "Or": "max", "Abs": "fabs"},
    **{"Less": "less", "LessOrEqual": "at most", "Equal": "equal", "Where": "where", "Round": "roundeven"},
    **{name: name.lower() for name in ("Sqrt", "Floor", "Ceil")},
}

FUNCTIONS: dict[str, Rule] = {
    **{name: _each(partial(apply, op)) for name, op in _PLAIN.items()},
    "Mul": _each(_times),
    "Max": _each(lambda *args: reduce(partial(apply, "max"), args)),
    "Min": _each(lambda *args: reduce(partial(apply, "min"), args)),
    "Greater": _each(lambda left, right: apply("less", right, left)),
    "GreaterOrEqual": _each(lambda left, right: apply("at most", right, left)),
    "Not": _each(lambda x: apply("sub", 1.0, x)),
    "IsNaN": _each(lambda x: apply("sub", 1.0, apply("equal", x, x))),
    "IsInf": _is_infinite,
    "Neg": _each(lambda x: x * -1.0),
    "Reciprocal": _each(lambda x: apply("div", 1.0, x)),
    "Sign": _each(lambda x: apply("less", 0.0, x) - apply("less", x, 0.0)),
    "Relu": _each(lambda x: apply("max", x, 0.0)),
    "PRelu": _each(_leaky),
    "LeakyRelu": lambda call: _leaky(call[0], call.get("alpha", 0.01)),
    "HardSigmoid": lambda call: _hard_sigmoid(call[0], call.get("alpha", 0.2), call.get("beta", 0.5)),
    "HardSwish": _each(lambda x: x * _hard_sigmoid(x)),
    "Gelu": lambda call: _gelu(call[0], call.get("approximate", "none")),
    "Elu": lambda call: _elu(call[0], call.get("alpha", 1.0)),
    "Celu": lambda call: _elu(call[0], call.get("alpha", 1.0), call.get("alpha", 1.0)),
    "Selu": lambda call: _elu(call[0], call.get("alpha", 1.6732632)) * call.get("gamma", 1.050701),
    **{name: _each(getattr(arithmetic, name.lower())) for name in ("Exp", "Log", "Erf", "Tanh", "Softplus", "Mish")},
    "Sin": _each(sine),
    "Cos": _each(partial(sine, half_turns=0.5)),
    "Atan": _each(arithmetic.arctangent),
    "Sigmoid": _each(sigmoid),
    "Pow": _each(_power),
    "Clip": _clip,
    "Cast": _cast,
}
RULES: dict[str, Rule] = FUNCTIONS | {
    "QuantizeLinear": lambda call: tabulated(call.program, quantize(call[0], *grid_of(call.node))),
    "DequantizeLinear": _dequantize,
}

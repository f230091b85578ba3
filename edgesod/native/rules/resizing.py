"""Resizing the planes of a map."""

from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import FLOAT, Expr, UnsupportedError, known
from edgesod.native.program import CHANNELS, Program
from edgesod.native.rounding import integers
from edgesod.native.values import Call, Rule


def _positions(call: Call, axis: int) -> NDArray[Any]:
    """Where each new pixel lies among the old ones."""
    before, after = call[0].shape[axis], call.shape[axis]
    scale = call.array(2)[axis - 4] if call.has(2) and call.array(2).size else after / before
    new, rule = np.arange(after), call.get("coordinate_transformation_mode", "half_pixel")
    if rule == "align_corners":
        return new * (before - 1) / max(after - 1, 1)
    if rule == "asymmetric":  # in 32 bits, since a nearest pixel can depend on the last one
        return new.astype(np.float32) / np.float32(scale)
    if rule not in ("half_pixel", "pytorch_half_pixel"):
        raise UnsupportedError(f"resizing by the rule {rule}")
    return np.zeros(1) if rule == "pytorch_half_pixel" and after == 1 else (new + 0.5) / scale - 0.5


def _between(x: Expr, axis: int, positions: NDArray[Any]) -> Expr:
    """Linear interpolation along one axis."""
    at = positions.clip(0, x.shape[axis] - 1)
    first = at.astype(int)
    before, after = (moves.take(x, axis, places) for places in (first, np.minimum(first + 1, x.shape[axis] - 1)))
    return (after - before) * moves.spread(known(at - first), before.shape, [axis]) + before


def _bilinear(program: Program, x: Expr, rows: NDArray[Any], columns: NDArray[Any]) -> Expr:
    """The map at those positions."""
    source, scale, zero = integers(x := program.settle(x)) or (x, 1.0, 0)
    wide = _between(as_float(source), 3, columns)
    if len(rows) > 2 * x.shape[2] or x.shape[CHANNELS] < program.cpu.lanes:  # each row is read often, or slowly
        wide = program.store(wide)
    result = _between(wide, 2, rows)
    return (result - zero if zero else result) * scale if source is not x else result


def _cubic(call: Call, x: Expr, axis: int) -> Expr:
    """Along one axis, by Keys's kernel."""
    x, at, a = call.program.settle(x), _positions(call, axis), call.get("cubic_coeff_a", -0.75)
    near, far, terms = [a + 2, -a - 3, 0, 1], [a, -5 * a, 8 * a, -4 * a], []
    for shift, kernel in enumerate((far, near, near, far), -1):
        places = np.floor(at).astype(int) + shift
        tap = moves.take(x, axis, places.clip(0, x.shape[axis] - 1))
        terms.append(tap * moves.spread(known(np.polyval(kernel, np.abs(places - at))), tap.shape, [axis]))
    return reduce(Expr.__add__, terms)


def _resize(call: Call) -> Expr:
    x, mode = call[0], call.get("mode", "nearest")
    if len(x.shape) != 4 or x.shape[:2] != call.shape[:2] or call.get("antialias") or call.get("exclude_outside"):
        raise UnsupportedError("resizing anything but planes, or with antialiasing")
    if mode != "nearest" and x.dtype == FLOAT:
        if mode == "cubic":
            return _cubic(call, _cubic(call, x, 3), 2)
        return _bilinear(call.program, x, _positions(call, 2), _positions(call, 3))
    if mode != "nearest" or call.get("nearest_mode") != "floor":
        raise UnsupportedError(f"this kind of {mode} resizing")
    x = call.program.settle(x)
    for axis in (2, 3):
        x = moves.take(x, axis, _positions(call, axis).clip(0, x.shape[axis] - 1).astype(int))
    return x


RULES: dict[str, Rule] = {"Resize": _resize}

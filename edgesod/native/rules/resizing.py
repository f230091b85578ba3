"""Resizing the planes of a map."""

import math
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.arithmetic import as_float, integers
from edgesod.native.expressions import FLOAT, Expr, UnsupportedError, known
from edgesod.native.program import CHANNELS, Program
from edgesod.native.values import Call, Rule

#: Along one axis. Antialiasing needs more taps the more it shrinks.
MAX_TAPS = 64


def _scale(call: Call, axis: int) -> float:
    return (
        float(call.array(2)[axis - 4]) if call.has(2) and call.array(2).size else call.shape[axis] / call[0].shape[axis]
    )


def _positions(call: Call, axis: int) -> NDArray[Any]:
    """Where each new pixel lies among the old ones."""
    before, after, scale = call[0].shape[axis], call.shape[axis], _scale(call, axis)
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


def _cubic(distance: NDArray[Any], a: float) -> NDArray[Any]:
    """Keys's kernel."""
    near, far = np.polyval([a + 2, -a - 3, 0, 1], distance), np.polyval([a, -5 * a, 8 * a, -4 * a], distance)
    return np.select([distance <= 1, distance < 2], [near, far])


def _filtered(call: Call, x: Expr, axis: int) -> Expr:
    """Along one axis, by a kernel of more than two taps."""
    cubic, side, at = call.get("mode") == "cubic", x.shape[axis], _positions(call, axis)
    stretch = max(1 / _scale(call, axis), 1) if call.get("antialias") else 1
    if 2 * (reach := math.ceil((1 + cubic) * stretch)) > MAX_TAPS:
        raise UnsupportedError(f"antialiasing over more than {MAX_TAPS} pixels")
    places = np.add.outer(np.arange(1 - reach, reach + 1), np.floor(at).astype(int))
    distance = np.abs(places - at) / stretch
    shares = _cubic(distance, call.get("cubic_coeff_a", -0.75)) if cubic else (1 - distance).clip(0)
    if call.get("exclude_outside"):
        shares *= (places >= 0) & (places < side)
    x = call.program.settle(x)
    taps = (moves.take(x, axis, own.clip(0, side - 1)) for own in places)
    terms = zip(taps, shares / shares.sum(0), strict=True)
    return reduce(Expr.__add__, (tap * moves.spread(known(share), tap.shape, [axis]) for tap, share in terms))


def _resize(call: Call) -> Expr:
    x, mode = call[0], call.get("mode", "nearest")
    if len(x.shape) != 4 or x.shape[:2] != call.shape[:2]:
        raise UnsupportedError("resizing anything but planes")
    if mode != "nearest" and x.dtype == FLOAT:
        if mode == "cubic" or call.get("antialias"):
            return _filtered(call, _filtered(call, x, 3), 2)
        return _bilinear(call.program, x, _positions(call, 2), _positions(call, 3))
    if mode != "nearest" or call.get("nearest_mode") != "floor":
        raise UnsupportedError(f"this kind of {mode} resizing")
    x = call.program.settle(x)
    for axis in (2, 3):
        x = moves.take(x, axis, _positions(call, axis).clip(0, x.shape[axis] - 1).astype(int))
    return x


RULES: dict[str, Rule] = {"Resize": _resize}

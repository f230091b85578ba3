"""Operators that move, join, pad or resample elements."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.graph import shape
from edgesod.native import moves, reductions
from edgesod.native.arithmetic import dequantize, quantize
from edgesod.native.expressions import FLOAT, Expr, UnsupportedError
from edgesod.native.values import Call, Rule


def _taken(call: Call, x: Expr, axis: int, indices: NDArray[Any]) -> Expr:
    source = call.program.settle(x) if indices.size > x.shape[axis] else x
    return moves.take(source, axis % len(x.shape), indices.ravel())


def _slice(call: Call) -> Expr:
    x, starts, stops = call[0], call.array(1).tolist(), call.array(2).tolist()
    axes = call.array(3).tolist() if call.has(3) else range(len(starts))
    steps = call.array(4).tolist() if call.has(4) else [1] * len(starts)
    for axis, *cut in zip(axes, starts, stops, steps, strict=True):
        x = _taken(call, x, axis, np.arange(x.shape[axis])[slice(*cut)])
    return x


def _tile(call: Call) -> Expr:
    x = call[0]
    for axis, (before, after) in enumerate(zip(x.shape, call.shape, strict=True)):
        x = _taken(call, x, axis, np.arange(after) % before)
    return x


def _split(call: Call) -> list[Expr]:
    axis = call.get("axis", 0)
    ends = np.cumsum([shape(part)[axis] for part in call.node.outputs])
    return [_taken(call, call[0], axis, part) for part in np.split(np.arange(ends[-1]), ends[:-1])]


def _concat(call: Call) -> Expr:
    """If the whole is rounded, each part is rounded on its way in."""
    parts, grid = call.operands(), call.next_grid
    parts = [quantize(part, *grid) for part in parts] if grid else parts
    whole = call.program.join(parts, call.get("axis") % len(call.shape), margin=call.margin)
    return dequantize(whole, *grid) if grid else whole


def _pad(call: Call) -> Expr:
    x, mode, around = call[0], call.get("mode", "constant"), [(0, 0)] * len(call.shape)
    axes = call.array(3).tolist() if call.has(3) else range(len(x.shape))
    for axis, pads in zip(axes, call.array(1).reshape(2, -1).T, strict=True):
        cut, added = (np.maximum(sign * pads, 0).tolist() for sign in (-1, 1))
        kept, around[axis] = np.arange(cut[0], x.shape[axis] - cut[1]), added
        x = _taken(call, x, axis, kept if mode == "constant" else np.pad(kept, added, mode))
    return x if x.shape == call.shape else call.program.framed(x, around, call.array(2).item() if call.has(2) else 0)


def _scatter(call: Call) -> Expr:
    """At fixed places, it is a choice among the old elements and the new."""
    if call.get("reduction", "none") != "none":
        raise UnsupportedError(f"a {call.node.op_type} that adds up")
    old, new = (call.program.reshape(x, (math.prod(x.shape),)) for x in (call[0], call[2]))
    sources, indices = np.arange(old.shape[0]).reshape(call.shape), call.array(1)
    places = tuple(np.moveaxis(indices, -1, 0))
    if call.node.op_type == "ScatterElements":
        axis = call.get("axis", 0) % indices.ndim
        places = tuple(indices if one == axis else own for one, own in enumerate(np.indices(indices.shape)))
    sources[places] = old.shape[0] + np.arange(new.shape[0]).reshape(sources[places].shape)
    return call.program.join([old, new], 0).at(0, sources.ravel())


def _depth_to_space(call: Call) -> Expr:
    (batch, _, *sides), block, channels = call[0].shape, call.get("blocksize"), call.shape[1]
    if call.get("mode", "DCR") == "DCR":
        return moves.transpose(
            call.program.reshape(call[0], (batch, block, block, channels, *sides)), [0, 3, 4, 1, 5, 2]
        )
    return moves.transpose(call.program.reshape(call[0], (batch, channels, block, block, *sides)), [0, 1, 4, 2, 5, 3])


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


def _resize(call: Call) -> Expr:
    x, mode = call[0], call.get("mode", "nearest")
    if len(x.shape) != 4 or x.shape[:2] != call.shape[:2] or call.get("antialias", 0):
        raise UnsupportedError("resizing anything but planes, or with antialiasing")
    if mode == "linear" and x.dtype == FLOAT:
        return reductions.bilinear(call.program, x, _positions(call, 2), _positions(call, 3))
    if mode != "nearest" or call.get("nearest_mode") != "floor":
        raise UnsupportedError(f"this kind of {mode} resizing")
    x = call.program.settle(x)
    for axis in (2, 3):
        x = moves.take(x, axis, _positions(call, axis).clip(0, x.shape[axis] - 1).astype(int))
    return x


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda call: call[0]),
    "Transpose": lambda call: moves.transpose(call[0], call.get("perm", range(len(call.shape))[::-1])),
    "Expand": lambda call: moves.spread(call.program.settle(call[0]), call.shape),
    "Gather": lambda call: _taken(call, call[0], call.get("axis", 0), call.array(1)),
    "Slice": _slice,
    "Tile": _tile,
    "Split": _split,
    "Concat": _concat,
    "Pad": _pad,
    "ScatterND": _scatter,
    "ScatterElements": _scatter,
    "DepthToSpace": _depth_to_space,
    "Resize": _resize,
}

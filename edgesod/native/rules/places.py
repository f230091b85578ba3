"""Operators that move, join or pad elements."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.graph import shape
from edgesod.native import moves
from edgesod.native.expressions import Expr, UnsupportedError
from edgesod.native.rounding import dequantize, quantize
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


def _by_rows(call: Call, x: Expr, indices: NDArray[Any]) -> tuple[Expr, NDArray[Any]]:
    """`x` with the axes that each of the `indices` points into as one, and the number of each place on those."""
    leading, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    return call.program.reshape(x, (math.prod(leading), *rest)), np.arange(math.prod(leading)).reshape(leading)


def _scatter(call: Call) -> Expr:
    """At fixed places, it is a choice among the old rows and the new."""
    if call.get("reduction", "none") != "none":
        raise UnsupportedError(f"a {call.node.op_type} that adds up")
    indices = call.array(1)
    if call.node.op_type == "ScatterElements":
        axis = call.get("axis", 0) % indices.ndim
        indices = np.stack([indices if one == axis else own for one, own in enumerate(np.indices(indices.shape))], -1)
    (old, sources), count = _by_rows(call, call[0], indices), math.prod(indices.shape[:-1])
    sources[tuple(np.moveaxis(indices, -1, 0))] = old.shape[0] + np.arange(count).reshape(indices.shape[:-1])
    return call.program.join([old, call.program.reshape(call[2], (count, *old.shape[1:]))], 0).at(0, sources.ravel())


def _depth_to_space(call: Call) -> Expr:
    (batch, _, *sides), block, channels = call[0].shape, call.get("blocksize"), call.shape[1]
    if call.get("mode", "DCR") == "DCR":
        return moves.transpose(
            call.program.reshape(call[0], (batch, block, block, channels, *sides)), [0, 3, 4, 1, 5, 2]
        )
    return moves.transpose(call.program.reshape(call[0], (batch, channels, block, block, *sides)), [0, 1, 4, 2, 5, 3])


def _gather_places(call: Call) -> Expr:
    if call.get("batch_dims"):
        raise UnsupportedError("a GatherND in batches")
    rows, numbers = _by_rows(call, call[0], indices := call.array(1))
    return _taken(call, rows, 0, numbers[tuple(np.moveaxis(indices, -1, 0))])


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"), lambda call: call[0]),
    "Transpose": lambda call: moves.transpose(call[0], call.get("perm", range(len(call.shape))[::-1])),
    "Expand": lambda call: moves.spread(call.program.settle(call[0]), call.shape),
    "Gather": lambda call: _taken(call, call[0], call.get("axis", 0), call.array(1)),
    "GatherND": _gather_places,
    "Slice": _slice,
    "Tile": _tile,
    "Split": _split,
    "Concat": _concat,
    "Pad": _pad,
    "ScatterND": _scatter,
    "ScatterElements": _scatter,
    "DepthToSpace": _depth_to_space,
}

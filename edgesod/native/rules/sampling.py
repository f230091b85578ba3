"""Reading a map at places that depend on the image, as in warping by a flow."""

from functools import reduce
from itertools import product

import numpy as np

from edgesod.native import moves
from edgesod.native.arithmetic import as_float, clamp, whole
from edgesod.native.expressions import Expr, UnsupportedError, apply
from edgesod.native.program import CHANNELS
from edgesod.native.rounding import integers
from edgesod.native.values import Call, Rule


def _neighbours(call: Call, axis: int, stride: int) -> list[tuple[Expr, Expr]]:
    """Along one axis: the offset of each pixel that is read, and its share. No offset leaves the map, even for NaN."""
    last, corners = call[0].shape[axis] - 1, call.get("align_corners", 0)
    at = moves.take(call.program.settle(call[1]), 3, np.array([3 - axis])) * ((last + 1 - corners) / 2) + last / 2
    at = clamp(at, 0.0, last) if call.get("padding_mode") == "border" else at
    first, neighbours = apply("floor", at), []
    for place, share in ((first, first + 1.0 - at), (first + 1.0, at - first)):
        inside = apply("at most", 0.0, place) * apply("at most", place, last)
        neighbours.append((whole(apply("where", inside, place, 0.0)) * stride, apply("where", inside, share, 0.0)))
    return neighbours


def _sample(call: Call) -> Expr:
    if len(call.shape) != 4 or call.get("mode", "linear") != "linear" or call.get("padding_mode") == "reflection":
        raise UnsupportedError("a GridSample that reflects, or is not bilinear")
    (source, scale, zero), terms = integers(call[0]) or (call[0], 1.0, 0), []
    source = call.program.store(source, CHANNELS)
    if source.buffer.size >= 2**31:
        raise UnsupportedError("a GridSample of 2 GB or more")
    origins = moves.spread(source.at(2, slice(1)).at(3, slice(1)), call.shape)
    rows, columns = (_neighbours(call, axis, int(np.ptp(source.tables[axis][:2]))) for axis in (2, 3))
    for (down, upper), (along, left) in product(rows, columns):
        offsets, shares = (
            moves.spread(call.program.store(x), call.shape, [0, 2, 3, 1]) for x in (down + along, upper * left * scale)
        )
        pixels = as_float(apply("fetch", origins, offsets))
        terms.append((pixels - zero if zero else pixels) * shares)
    return reduce(Expr.__add__, terms)


RULES: dict[str, Rule] = {"GridSample": _sample}

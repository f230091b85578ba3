"""What a tile asks the cache to fetch for a later one. The chip foresees long streams itself, but not short rows."""

from collections.abc import Iterator

from edgesod.native.expressions import ITEM
from edgesod.native.loops import Loop, Nest
from edgesod.runtime.executable import ALIGNMENT

#: In bytes: a buffer that is still in the cache, a short row, and how far ahead a kernel without a fold looks.
SMALL, SHORT_ROW, AHEAD = 1 << 17, 2048, 1024


def _next_inputs(nest: Nest, row: int, outer: Loop, inner: Loop) -> tuple[range, int]:
    """All tiles of the inner loop read the same inputs, so each fetches a share of the next."""
    span = ITEM[nest.leaves[row].dtype].itemsize
    for loop in sorted(nest.folded, key=lambda loop: abs(loop.offsets[row, 1])):
        span *= loop.size if loop.strides[row] == span else 1
    share, ahead = -(-span // nest.tile.blocks(inner)), int(outer.offsets[row, nest.tile.extent(outer)])
    return range(ahead, ahead + (share if 4 * share >= ALIGNMENT else 0), ALIGNMENT), share


def _further_on(nest: Nest, row: int, loops: list[Loop]) -> range:
    """The same place in a later row if rows are short. Of a window, only the last row is new."""
    tile, inner = nest.tile, loops[-1]
    length, ahead = abs(int(inner.offsets[row, 1])) * inner.size, AHEAD // 4 if nest.reductions else AHEAD
    if len(loops) > 1 and length <= SHORT_ROW:
        ahead = int(loops[-2].offsets[row, tile.extent(loops[-2])]) * (1 if nest.reductions else -(-AHEAD // length))
    ahead += sum(int(loop.offsets[row, -1]) for loop in nest.folded if loop is not nest.taps(tile))
    dense = tile.along and nest.is_dense(row, tile.along)
    return range(ahead, ahead + (tile.width * ITEM[nest.leaves[row].dtype].itemsize if dense else 1), ALIGNMENT)


def prefetches(nest: Nest) -> Iterator[tuple[int, range, dict[Loop, int]]]:
    """A leaf's row, the distances from where the tile reads it, and what each block of a loop adds to those."""
    loops = [loop for loop in nest.free if nest.tile.blocks(loop) > 1]
    for row, leaf in enumerate(nest.leaves):
        own, buffer = [loop for loop in loops if loop.strides[row] != 0], leaf.buffer
        if buffer.data is not None or buffer.private or buffer.size < SMALL:
            continue
        if not own or any(loop.strides[row] is None for loop in own):
            continue
        if own[-1] is loops[-1]:
            yield row, _further_on(nest, row, own), {}
        elif any(loop.strides[row] for loop in nest.folded):
            distances, share = _next_inputs(nest, row, own[-1], loops[-1])
            yield row, distances, {loops[-1]: share}

"""A large image's probabilities, from overlapping tiles. Only about one row of tiles is in memory."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from edgesod.data.images import Floats, Mask, Pixels
from edgesod.data.sources import Patch, Source
from edgesod.data.tiles import Tiling, as_seen, blending_weights
from edgesod.runtime.overlap import chunks, overlapped

#: Tiles of up to this many pixels in all are queued, so that the workers go on while a strip is read or written.
QUEUED_PIXELS = 1 << 24


class Strip(NamedTuple):
    """Finished rows of an image, at its full width. The probability is 0 where there is no data."""

    top: int
    probability: Floats
    rgb: Pixels
    valid: Mask | None

    @classmethod
    def of(cls, top: int, probability: Floats, patch: Patch) -> "Strip":
        rgb, valid = (None if part is None else part[: len(probability)] for part in patch)
        return cls(top, probability if valid is None else probability * valid, rgb, valid)  # type: ignore[arg-type]


class _Tile(NamedTuple):
    row: int
    column: int
    #: The whole row's pixels.
    patch: Patch


def blend_tiles(
    source: Source, tiling: Tiling, run: Callable[[Sequence[Pixels]], list[Floats]], batch: int, workers: int
) -> Generator[Strip, None, None]:
    """`run` gives the map of each of up to `batch` images."""
    source.read((slice(1), slice(1)))  # a picture's shape is sure only once it is decoded
    (height, width), side = source.shape, tiling.side(source.shape)
    tops, lefts = tiling.starts(height, side), tiling.starts(width, side)
    down, across = blending_weights(tops, height, side), blending_weights(lefts, width, side)

    def cut() -> Iterator[_Tile]:
        for row, top in enumerate(tops):
            patch = source.read((slice(top, min(top + side, height)), slice(None)))
            yield from (_Tile(row, column, patch) for column in range(len(lefts)))

    def weigh(tiles: list[_Tile]) -> list[tuple[_Tile, Floats | None]]:
        images = {}
        for index, (_, column, (rgb, valid)) in enumerate(tiles):
            own = np.s_[:, lefts[column] : lefts[column] + side]
            if valid is None or valid[own].any():
                images[index] = as_seen(rgb[own], None if valid is None else valid[own], side)
        shares = {}
        for index, probability in zip(images, run(list(images.values())) if images else (), strict=True):
            rows, columns = down[tiles[index].row], across[tiles[index].column]
            shares[index] = share = probability[: len(rows), : len(columns)]
            share *= rows[:, None]
            share *= columns
        return [(tile, shares.get(index)) for index, tile in enumerate(tiles)]

    total = np.zeros((min(side, height), width), np.float32)
    ahead = min(QUEUED_PIXELS // side**2, len(lefts) + 8) // batch if workers > 1 else 0
    for results in overlapped(weigh, chunks(cut(), batch), workers, ahead):
        for (row, column, patch), share in results:
            if share is not None:
                total[:, lefts[column] : lefts[column] + side] += share
            if column == len(lefts) - 1:
                done = (tops[row + 1] if row + 1 < len(tops) else height) - tops[row]
                yield Strip.of(tops[row], np.minimum(total[:done], 1), patch)
                total[:-done], total[-done:] = total[done:], 0

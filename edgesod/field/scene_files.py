"""Writing a GeoTIFF from the top down, on its scene's grid."""

import io
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import rasterio
from rasterio.windows import Window

from edgesod.data.geotiff import gdal
from edgesod.data.images import Mask, Pixels
from edgesod.data.sources import Source
from edgesod.field.stamps import TIFF_TAG
from edgesod.files import replacing

BLOCK = 256
LOSSLESS = {"count": 1, "compress": "deflate", "zlevel": 3}
PHOTO = {"count": 3, "compress": "jpeg", "photometric": "ycbcr", "jpeg_quality": 80}


class _Watched(io.FileIO):
    """GDAL writes its last blocks on closing, where rasterio raises nothing. So the file itself notes a failure."""

    def __init__(self, path: str, mode: str, failures: list[OSError]) -> None:
        super().__init__(path, mode)
        self._failures = failures

    def write(self, content: Any) -> int:
        rest = memoryview(content).cast("B")
        size = len(rest)
        try:
            while rest and not self._failures:
                rest = rest[super().write(rest) :]
        except OSError as error:
            self._failures.append(error)
        return size

    def close(self) -> None:
        if not self.closed and self.writable():
            try:
                os.fsync(self.fileno())
            except OSError as error:
                self._failures.append(error)
        super().close()


@contextmanager
def scene_file(
    path: Path, source: Source, colour: bool, stamp: str, tags: Mapping[str, object]
) -> Iterator[Callable[[Pixels, Mask | None], None]]:
    """A function that takes the next rows, and which of them hold data. That goes into the file's mask band."""
    height, width = source.shape
    failures: list[OSError] = []
    waiting: list[tuple[Pixels, Mask | None]] = []
    top = 0

    def opener(name: str, mode: str = "r") -> _Watched:
        return _Watched(name, mode, failures)

    def add(rows: Pixels, valid: Mask | None) -> None:
        """Only whole blocks are written, so that none is compressed twice."""
        nonlocal top
        for earlier, earlier_valid in waiting:
            rows = np.concatenate([earlier, rows])
            valid = None if valid is None or earlier_valid is None else np.concatenate([earlier_valid, valid])
        count = len(rows) if top + len(rows) == height else len(rows) // BLOCK * BLOCK
        waiting[:] = [(rows[count:], None if valid is None else valid[count:])]
        if count:
            window = Window(0, top, width, count)
            dataset.write(np.moveaxis(np.atleast_3d(rows[:count]), 2, 0), window=window)
            if valid is not None:
                dataset.write_mask(valid[:count], window=window)
            top += count
        if failures:
            raise failures[0]

    layout = {"dtype": "uint8", "tiled": True, "blockxsize": BLOCK, "blockysize": BLOCK, "bigtiff": "if_safer"}
    profile = layout | (PHOTO if colour else LOSSLESS) | (source.place or {})
    with replacing(path) as partial, gdal():
        try:
            with rasterio.open(partial.absolute(), "w", "GTiff", width, height, opener=opener, **profile) as dataset:
                dataset.update_tags(**{TIFF_TAG: stamp}, **tags)
                yield add
        finally:
            if failures:  # the cause of whatever GDAL made of it
                raise failures[0]

"""An image file of any kind, as something to read windows from. Prediction, calibration and training all do."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from edgesod.data.images import TIFF_SUFFIXES, Mask, Pixels, picture_shape, read_rgb
from edgesod.errors import InputError

#: Rows and columns.
Window = tuple[slice, slice]
EVERYTHING: Window = slice(None), slice(None)
#: RGB, and which pixels hold data, or None if all do.
Patch = tuple[Pixels, Mask | None]


@dataclass(frozen=True)
class Reading:
    """What the user says of the files. `bands` count from 1; `levels` are the samples that mean black and white."""

    bands: tuple[int, ...] | None = None
    levels: tuple[float, float] | None = None

    @classmethod
    def of(cls, bands: Sequence[int] | None, levels: Sequence[float] | None) -> "Reading":
        if bands is not None and (len(bands) not in (1, 3) or min(bands) < 1):
            raise InputError("--bands takes the numbers of red, green and blue, or of one grey band, counted from 1.")
        if levels is not None and (len(levels) != 2 or not -math.inf < levels[0] < levels[1] < math.inf):
            raise InputError("--range takes the sample for black and then a greater one for white, as in 0,4095.")
        return cls(tuple(bands) if bands else None, (float(levels[0]), float(levels[1])) if levels else None)


class Source(Protocol):
    @property
    def shape(self) -> tuple[int, int]:
        """Height and width. Before a picture is read, they may be swapped."""

    @property
    def place(self) -> dict[str, Any] | None:
        """For a scene, rasterio's `crs` with `transform`, `gcps` or `rpcs`, as far as it has them."""

    @property
    def facts(self) -> dict[str, Any]:
        """How samples became RGB, where that is not obvious."""

    def read(self, window: Window) -> Patch: ...

    def close(self) -> None: ...


class Frame:
    """Pixels in memory."""

    place = None

    def __init__(self, rgb: Pixels, valid: Mask | None = None) -> None:
        self._rgb, self._valid = rgb, valid

    @property
    def shape(self) -> tuple[int, int]:
        return self._rgb.shape[0], self._rgb.shape[1]

    @property
    def facts(self) -> dict[str, Any]:
        return {}

    def read(self, window: Window) -> Patch:
        return self._rgb[window], None if self._valid is None else self._valid[window]

    def close(self) -> None:
        pass


class Picture:
    """A file that is decoded whole, when it is first read."""

    place = None

    def __init__(self, path: Path, shape: tuple[int, int], reading: Reading) -> None:
        self._path, self._stored_shape, self._reading = path, shape, reading
        self._frame: Frame | None = None

    def _decode(self) -> Pixels:
        rgb, bands = read_rgb(self._path, self._reading.levels), self._reading.bands
        if bands and max(bands) > 3:
            raise InputError(f"{self._path} is a picture with three bands, so it has no band {max(bands)}.")
        return rgb.take([band - 1 for band in (bands * 3)[:3]], 2) if bands else rgb

    @property
    def shape(self) -> tuple[int, int]:
        return self._stored_shape if self._frame is None else self._frame.shape

    @property
    def facts(self) -> dict[str, Any]:
        return {}

    def read(self, window: Window) -> Patch:
        self._frame = self._frame or Frame(self._decode())
        return self._frame.read(window)

    def close(self) -> None:
        self._frame = None


def open_source(path: Path, reading: Reading) -> Source:
    """Reads only the header. The caller closes the result."""
    if path.suffix.lower() not in TIFF_SUFFIXES:
        return Picture(path, picture_shape(path), reading)
    from edgesod.data.geotiff import Scene, is_picture, open_tiff

    dataset = open_tiff(path)
    if is_picture(dataset) and not reading.bands:
        with dataset:
            return Picture(path, dataset.shape, reading)
    return Scene(path, dataset, reading)

"""Scenes: TIFF files that are read window by window, through GDAL, and become 8-bit RGB by one range."""

import warnings
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import rasterio
from numpy.typing import NDArray
from rasterio.enums import MaskFlags
from rasterio.errors import NotGeoreferencedWarning, RasterioError
from rasterio.io import DatasetReader

from edgesod.data.images import Mask, Pixels, scale_to_bytes
from edgesod.data.sources import Patch, Reading, Window
from edgesod.errors import InputError

MAX_SIDE = 200_000
#: A TIFF with more pixels is read in windows, with or without georeferencing.
WINDOWED_FROM = 50_000_000
#: GDAL's own default is a twentieth of the machine's memory, which one pass over a scene would fill for nothing.
CACHE_BYTES = 96 << 20
#: The range comes from a grid of this many squares a side, of this many pixels a side. That is all of a small scene.
GRID, SQUARE = 12, 128
#: The percentage of samples at each end that the range may clip. Bright specks are often the objects.
TAIL = 0.01
COLOURS = ("red", "green", "blue")

warnings.filterwarnings("ignore", category=NotGeoreferencedWarning)


def gdal() -> rasterio.Env:
    """GDAL's settings while we read or write: a bounded cache, masks inside the file, and damage as an error."""
    return rasterio.Env(GDAL_CACHEMAX=CACHE_BYTES, GDAL_TIFF_INTERNAL_MASK=True, GDAL_ERROR_ON_LIBJPEG_WARNING=True)


def open_tiff(path: Path) -> DatasetReader:
    """Only as a TIFF: other formats of GDAL's can name further files and servers."""
    try:
        dataset = rasterio.open(path.absolute(), driver="GTiff")
    except (RasterioError, UnicodeError) as error:
        raise InputError(f"Cannot read {path}: it is damaged, or is not a TIFF.") from error
    if max(dataset.shape) > MAX_SIDE:
        with dataset:
            raise InputError(f"{path} is {dataset.width}x{dataset.height}. Cut it to at most {MAX_SIDE} pixels a side.")
    return dataset


def place_of(dataset: DatasetReader) -> dict[str, Any]:
    gcps, gcp_crs = dataset.gcps
    transform = None if dataset.transform.is_identity else dataset.transform
    found = {"crs": dataset.crs or gcp_crs, "transform": transform, "gcps": gcps, "rpcs": dataset.rpcs}
    return {key: value for key, value in found.items() if value}


def is_picture(dataset: DatasetReader) -> bool:
    """Whether this is what a camera or an image editor saves, which OpenCV reads with its orientation."""
    colours = tuple(colour.name for colour in dataset.colorinterp)
    return (
        not place_of(dataset)
        and dataset.nodata is None
        and dataset.dtypes[0] in ("uint8", "uint16")
        and (dataset.dtypes[0] == "uint8" or dataset.count == 1 or dataset.interleaving.name == "pixel")
        and colours in (("gray",), ("palette",), ("gray", "alpha"), COLOURS, (*COLOURS, "alpha"))
        and dataset.width * dataset.height < WINDOWED_FROM
    )


def _choose_bands(path: Path, dataset: DatasetReader, wanted: tuple[int, ...] | None) -> list[int]:
    if wanted:
        if max(wanted) > dataset.count:
            raise InputError(f"{path} has {dataset.count} bands, so it has no band {max(wanted)}.")
        return list(wanted)
    colours = [colour.name for colour in dataset.colorinterp]
    # Names first: GDAL tags the first three bands of any 8-bit file as RGB, unless it is told not to.
    for names in ([(name or "").strip().lower() for name in dataset.descriptions], colours):
        if set(COLOURS) <= set(names):
            return [names.index(colour) + 1 for colour in COLOURS]
    if len(bands := [band for band, colour in enumerate(colours, 1) if colour != "alpha"]) not in (1, 3):
        raise InputError(
            f"{path} has {len(bands)} bands, and does not say which are red, green and blue. "
            "Pass them, as in --bands 3,2,1."
        )
    return bands


def _squares(side: int, count: int) -> list[slice]:
    if side <= count * SQUARE:
        return [slice(0, side)]
    return [slice(start, start + SQUARE) for start in np.linspace(0, side - SQUARE, count).astype(int).tolist()]


class Scene:
    def __init__(self, path: Path, dataset: DatasetReader, reading: Reading) -> None:
        self._path, self._dataset, self._reading = path, dataset, reading
        self.shape, self.place, self.close = dataset.shape, place_of(dataset), dataset.close
        try:
            if dataset.dtypes[0].startswith("complex"):
                raise InputError(f"{path} has complex samples. Convert them to amplitudes.")
            self._bands = _choose_bands(path, dataset, reading.bands)
        except InputError:
            dataset.close()
            raise

    @property
    def facts(self) -> dict[str, Any]:
        return {"bands": self._bands, "range": list(self._levels)}

    def _samples(self, window: Window) -> tuple[NDArray[Any], Mask | None]:
        """Bands×H×W. A pixel holds data if any band does, since nodata 0 also marks a band that is merely dark."""
        dataset = self._dataset
        window_of = rasterio.windows.Window.from_slices(*window, *self.shape)
        try:
            with gdal():
                samples = dataset.read(self._bands, window=window_of)
                flags = dataset.mask_flag_enums[self._bands[0] - 1]
                masks = self._bands[:1] if MaskFlags.per_dataset in flags else self._bands
                valid = None if MaskFlags.all_valid in flags else dataset.read_masks(masks, window=window_of).any(0)
        except RasterioError as error:
            raise InputError(f"Cannot read {self._path}: it is damaged or cut short.") from error
        if samples.dtype.kind == "f":
            finite = np.isfinite(samples)
            valid = finite.any(0) if valid is None else valid & finite.any(0)
            samples[~finite] = 0
        if dataset.nodata:  # in one band of a valid pixel, it must not pass for a bright sample
            samples[samples == dataset.nodata] = 0 if samples.dtype != np.uint8 else dataset.nodata
        return samples, valid

    def _valid_samples(self, rows: list[slice], columns: list[slice]) -> NDArray[Any]:
        parts = map(self._samples, product(rows, columns))
        return np.concatenate([(samples if valid is None else samples[:, valid]).ravel() for samples, valid in parts])

    @cached_property
    def _levels(self) -> tuple[float, float]:
        """Black stays at zero and all bands share one white, so that colour and contrast are the scene's own."""
        if self._reading.levels or self._dataset.dtypes[0] == "uint8":
            return self._reading.levels or (0, 255)
        samples = self._valid_samples(*(_squares(side, GRID) for side in self.shape))
        for top in range(0, self.shape[0], SQUARE):
            if samples.size < SQUARE**2 and max(self.shape) > GRID * SQUARE:  # the grid all but missed the data
                samples = np.append(samples, self._valid_samples([slice(top, top + SQUARE)], [slice(None)]))
        if not samples.size:
            return 0, 255
        for step in (1, 256, 257):  # 8-bit data in wider samples
            if samples.min() >= 0 and samples.max() <= 255 * step and not (samples % np.float32(step)).any():
                return 0, 255 * step
        low, median, high = np.percentile(samples, [TAIL, 50, 100 - TAIL]).tolist()
        low = min(low, 0)
        high = max(high, min(2 * median - low, float(samples.max())))  # the sea around a tiny ship stays dark
        return low, high if high > low else low + 1

    def _colours(self, samples: NDArray[Any]) -> Pixels:
        if self._dataset.colorinterp[self._bands[0] - 1].name == "palette":
            table = np.array(list(self._dataset.colormap(self._bands[0]).values()), np.uint8)
            return table[:, :3].take(samples[0], 0, mode="clip")
        planes = [scale_to_bytes(plane, *self._levels) for plane in samples]
        return np.asarray(cv2.merge((planes * 3)[:3]))

    def read(self, window: Window) -> Patch:
        """A few rows at a time, so that the wide samples of a whole strip are never in memory."""
        rows, columns = (range(side)[part] for side, part in zip(self.shape, window, strict=True))
        rgb, masks = np.empty((len(rows), len(columns), 3), np.uint8), []
        for top in rows[::SQUARE]:
            samples, valid = self._samples((slice(top, min(top + SQUARE, rows.stop)), window[1]))
            rgb[top - rows.start :][:SQUARE] = self._colours(samples)
            masks += [] if valid is None else [valid]
        return rgb, np.concatenate(masks) if masks else None

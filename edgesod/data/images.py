"""Reading and writing image files. Every path through the product decodes here."""

import warnings
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from edgesod.errors import InputError

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

TIFF_SUFFIXES = (".tif", ".tiff")
SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".webp", *TIFF_SUFFIXES)
FORMATS = ("JPEG", "PNG", "BMP", "WEBP", "TIFF")

#: Of a file that is decoded whole. Pillow refuses from 179 million, and aerial cameras have up to 151 million.
MAX_PIXELS = 175_000_000

# A bad file is reported once, by name, in our own message.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


def list_images(folder: Path, suffixes: tuple[str, ...] = SUFFIXES) -> list[Path]:
    """The image files directly in `folder`, without hidden ones such as macOS's `._*`."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in suffixes and not path.name.startswith(".") and not path.is_dir()
    )


def picture_shape(path: Path) -> tuple[int, int]:
    """The height and width in the file's header, before any EXIF turn. Refuses a picture that is too large."""
    try:
        with Image.open(path, formats=FORMATS) as image:
            width, height = image.size
    except (OSError, ValueError, SyntaxError) as error:
        reason = getattr(error, "strerror", None) or "it is damaged, or is not an image"
        raise InputError(f"Cannot read {path}: {reason}.") from error
    except Image.DecompressionBombError:
        width = height = MAX_PIXELS
    if width * height > MAX_PIXELS:
        raise InputError(f"{path} has too many pixels to decode whole. Convert it to TIFF, which is read in windows.")
    return height, width


def _decode(path: Path, flags: int) -> NDArray[Any]:
    if path.suffix.lower() not in TIFF_SUFFIXES:  # Pillow knows fewer kinds of TIFF than OpenCV
        picture_shape(path)
    try:
        pixels = cv2.imdecode(np.fromfile(path, np.uint8), flags | cv2.IMREAD_ANYDEPTH)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from error
    except cv2.error:
        pixels = None
    if pixels is None:
        raise InputError(f"Cannot read {path}: it is damaged, or is not an image.")
    if pixels.dtype not in (np.uint8, np.uint16):
        raise InputError(f"Cannot read {path}: its samples are {pixels.dtype}. Save it with 8 or 16 bits.")
    return pixels


def _to_bytes(pixels: NDArray[Any]) -> Pixels:
    return pixels if pixels.dtype == np.uint8 else scale_to_bytes(pixels, 0, 65535)


def scale_to_bytes(pixels: NDArray[Any], low: float, high: float) -> Pixels:
    """`low` becomes 0 and `high` 255."""
    if pixels.dtype == np.uint8 and (low, high) == (0, 255):
        return pixels
    if pixels.dtype not in (np.uint8, np.uint16, np.int16, np.float32):
        pixels = pixels.astype(np.float64)
    rows, gain = pixels.reshape(len(pixels), -1), 255 / (high - low)
    clipped = rows.clip(low, high) if rows.dtype.kind == "f" else rows
    return np.asarray(cv2.addWeighted(clipped, gain, clipped, 0, -low * gain, dtype=cv2.CV_8U), np.uint8).reshape(
        pixels.shape
    )


def read_rgb(path: Path, levels: tuple[float, float] | None = None) -> Pixels:
    """H×W×3 RGB, turned upright by its EXIF orientation. `levels` are the samples that mean black and white."""
    pixels = _decode(path, cv2.IMREAD_COLOR_RGB)
    if levels is None and pixels.dtype == np.uint16 and 0 < (peak := int(pixels.max())) < 1 << 14:
        raise InputError(
            f"{path} has 16-bit samples that reach only {peak}, so its white level is unknown. "
            "Pass it, as in --range 0,4095."
        )
    return scale_to_bytes(pixels, *levels) if levels else _to_bytes(pixels)


def read_map(path: Path) -> Pixels:
    """A saliency map, H×W grey."""
    return _to_bytes(_decode(path, cv2.IMREAD_GRAYSCALE))


def read_mask(path: Path) -> Mask:
    """Objects are grey above 128; in a mask whose largest value is 1 or 255, that value is white at any depth."""
    grey = _decode(path, cv2.IMREAD_GRAYSCALE)
    peak = int(grey.max())
    if peak <= 1:
        return grey > 0
    mask = (grey if peak <= 255 else _to_bytes(grey)) > 128
    if not mask.any():
        raise InputError(f"The marks in {path} are all darker than mid-grey. Save objects as white on black.")
    return mask


def to_map(probability: Floats) -> Pixels:
    """The 8-bit map that is saved and scored: rounded, never stretched."""
    return np.asarray(cv2.convertScaleAbs(probability, alpha=255), np.uint8)

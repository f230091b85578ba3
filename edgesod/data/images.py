"""Reading and writing image files. Every path through the product decodes here."""

import zlib
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.errors import InputError
from edgesod.files import write_whole

Pixels = NDArray[np.uint8]
Floats = NDArray[np.float32]
Mask = NDArray[np.bool_]

SUFFIXES = (".jpg", ".jpeg", ".png", ".bmp", ".tif", ".tiff", ".webp")

_PNG_HEADER = 33
_TEXT = b"tEXtSoftware\0edgesod"
_STAMP = (len(_TEXT) - 4).to_bytes(4, "big") + _TEXT + zlib.crc32(_TEXT).to_bytes(4, "big")

# A bad file is reported once, by name, in our own message.
cv2.utils.logging.setLogLevel(cv2.utils.logging.LOG_LEVEL_SILENT)


def list_images(folder: Path) -> list[Path]:
    """The image files directly in `folder`, without hidden ones such as macOS's `._*`."""
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}.")
    return sorted(
        path
        for path in folder.iterdir()
        if path.suffix.lower() in SUFFIXES and not path.name.startswith(".") and not path.is_dir()
    )


def _decode(path: Path, flags: int) -> NDArray[Any]:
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
    return pixels if pixels.dtype == np.uint8 else np.rint(pixels / np.float32(257)).astype(np.uint8)


def read_rgb(path: Path) -> Pixels:
    """H×W×3 RGB, turned upright by its EXIF orientation."""
    pixels = _decode(path, cv2.IMREAD_COLOR_RGB)
    if pixels.dtype == np.uint16 and 0 < (peak := int(pixels.max())) < 1 << 14:
        raise InputError(
            f"{path} has 16-bit samples that reach only {peak}, so its white level is unknown. Scale it to 8 bits."
        )
    return _to_bytes(pixels)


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


def write_map(path: Path, saliency: Pixels) -> None:
    png = cv2.imencode(".png", saliency)[1].tobytes()
    write_whole(path, png[:_PNG_HEADER] + _STAMP + png[_PNG_HEADER:], durable=False)


def is_our_map(path: Path) -> bool:
    """Whether `write_map` wrote this file. A mask of the same name and size must never be replaced."""
    with path.open("rb") as file:
        return file.read(_PNG_HEADER + len(_STAMP)).endswith(_STAMP)

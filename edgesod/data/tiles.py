"""How a large image is cut into the squares that the network sees."""

import math
from dataclasses import dataclass

import cv2
import numpy as np

from edgesod.data.images import Floats, Mask, Pixels
from edgesod.errors import InputError, require_between

#: An image within both limits takes one pass. EORSSD's largest is 2146×1241.
ONE_PASS_SIDE, ONE_PASS_PIXELS = 2200, 2_750_000
#: The side of a tile in the image's pixels. It is that of a typical EORSSD image, so objects look as they did there.
TILE = 512
MIN_TILE = 16
#: Of a row of tiles, which is held in memory.
MAX_STRIP_PIXELS = 175_000_000


def is_large(shape: tuple[int, ...]) -> bool:
    return max(shape[:2]) > ONE_PASS_SIDE or shape[0] * shape[1] > ONE_PASS_PIXELS


@dataclass(frozen=True)
class Tiling:
    """`tile` is the side of a tile in the image's pixels, 0 for one pass, or None to tile only large images."""

    tile: int | None = None
    overlap: float = 0.25

    def __post_init__(self) -> None:
        if self.tile:
            require_between("--tile", self.tile, MIN_TILE, math.isqrt(MAX_STRIP_PIXELS))
        require_between("--overlap", self.overlap, 0, 0.75)

    def side(self, shape: tuple[int, ...]) -> int:
        """The side of this image's tiles, or 0."""
        side = TILE * is_large(shape) if self.tile is None else self.tile
        if min(side or shape[0], shape[0]) * shape[1] > MAX_STRIP_PIXELS:
            raise InputError(f"A {shape[1]}x{shape[0]} image needs a smaller --tile to fit in memory.")
        return side

    def starts(self, length: int, side: int) -> list[int]:
        """Evenly spaced, from one edge to the other."""
        count = 1 + math.ceil(max(length - side, 0) / round(side * (1 - self.overlap)))
        return [index * max(length - side, 0) // max(count - 1, 1) for index in range(count)]


def blending_weights(starts: list[int], length: int, side: int) -> list[Floats]:
    """Along one axis, each tile's share of its pixels. It fades out towards an edge, and all shares add up to one."""
    bell = np.sin(np.pi * (np.arange(side) + 0.5) / side)[:length] ** 2
    total = np.zeros(length)
    for start in starts:
        total[start : start + side] += bell
    return [(bell / total[start : start + side]).astype(np.float32) for start in starts]


def as_seen(rgb: Pixels, valid: Mask | None, side: int = 0) -> Pixels:
    """For the network: nodata takes the mean colour, lest it look like an object, and a short side is mirrored."""
    if valid is not None and not valid.all():
        colour = np.rint(cv2.mean(rgb, valid.view(np.uint8))[:3]).astype(np.uint8)
        rgb = np.where(valid[..., None], rgb, colour)
    if min(rgb.shape[:2]) < side:
        rgb = np.asarray(cv2.copyMakeBorder(rgb, 0, side - rgb.shape[0], 0, side - rgb.shape[1], cv2.BORDER_REFLECT))
    return rgb

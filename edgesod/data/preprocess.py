"""From pixels to a network's input and back. Training, calibration, validation and prediction all use this."""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats, Pixels


def resize(image: NDArray[Any], height: int, width: int) -> NDArray[Any]:
    """Bilinear resizing. A side is first halved while it is twice too long, so that no pixel is skipped."""
    while image.shape[:2] != (height, width):
        rows, columns = image.shape[:2]
        if rows < 2 * height and columns < 2 * width:
            rows, columns = height, width
        else:
            rows, columns = (
                (rows // 2 if rows >= 2 * height else rows),
                (columns // 2 if columns >= 2 * width else columns),
            )
        image = cv2.resize(image, (columns, rows), interpolation=cv2.INTER_LINEAR)
    return image


@dataclass(frozen=True)
class Preprocessing:
    """Stored with the weights. `mean` and `std` are for RGB in 0..1."""

    height: int
    width: int
    mean: tuple[float, ...] = (0.485, 0.456, 0.406)
    std: tuple[float, ...] = (0.229, 0.224, 0.225)

    @property
    def size(self) -> tuple[int, int]:
        return self.height, self.width

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Preprocessing":
        return cls(stored["height"], stored["width"], tuple(stored["mean"]), tuple(stored["std"]))

    def __call__(self, rgb: Pixels, out: Floats | None = None) -> Floats:
        """H×W×3 uint8 of any size in, 3×height×width float32 out."""
        if out is None:
            out = np.empty((3, self.height, self.width), np.float32)
        planes = cv2.split(resize(rgb, self.height, self.width))
        for plane, target, mean, std in zip(planes, out, self.mean, self.std, strict=True):
            np.multiply(plane, np.float32(1 / (255 * std)), out=target)
            target -= np.float32(mean / std)
        return out

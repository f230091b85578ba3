"""Random changes to a training pair. Overhead imagery has no up, so every flip and turn is a valid image."""

from dataclasses import dataclass

import cv2
import numpy as np

from edgesod.data.images import Floats, Mask, Pixels
from edgesod.data.preprocess import Preprocessing, resize


@dataclass(frozen=True)
class Augmentation:
    rotate_share: float = 0.0
    zoom: tuple[float, float] = (1.0, 1.0)
    #: Deviation of the logarithms of contrast and brightness; colour balance varies by a quarter of it.
    lighting: float = 0.0
    blur_share: float = 0.0

    def __call__(
        self, rgb: Pixels, mask: Mask, preprocessing: Preprocessing, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """The network's input, 3×H×W, and its soft mask, 1×H×W."""
        size = np.array([preprocessing.width, preprocessing.height])
        zoom = np.exp(rng.uniform(*np.log(self.zoom)))
        source = np.rint(size * zoom).astype(int)
        turn = rng.uniform(-np.pi / 2, np.pi / 2) if rng.random() < self.rotate_share else 0.0
        matrix = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * rng.choice([-1, 1], 2)
        if size[0] == size[1] and rng.random() < 0.5:
            matrix = matrix[::-1]
        # Whole-pixel shifts, so that a pair which is only flipped is not blurred.
        shift = np.rint((size - 1) / 2 - matrix @ (source - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * abs(source - size))
        image, soft = (
            cv2.warpAffine(
                resize(pixels, source[1], source[0]),
                np.column_stack([matrix, shift]),
                tuple(size.tolist()),
                borderMode=cv2.BORDER_REFLECT,
            )
            for pixels in (rgb, mask.view(np.uint8) * np.uint8(255))
        )
        if rng.random() < self.blur_share:
            image = cv2.GaussianBlur(image, (5, 5), 0)
        contrast, brightness = np.exp(rng.normal(0, self.lighting, 2))
        gains = brightness * np.exp(rng.normal(0, self.lighting / 4, 3))
        grey = np.mean(cv2.mean(image)[:3])
        levels = ((np.arange(256)[:, None, None] - grey) * contrast + grey) * gains
        lit = np.asarray(cv2.LUT(image, np.rint(levels.clip(0, 255)).astype(np.uint8)), np.uint8)
        return preprocessing(lit), (soft[None] / 255).astype(np.float32)

"""Generated overhead scenes, for when no imagery is at hand: ships, aircraft, tanks and islands on plain ground.

They show whether two networks agree. They say nothing about accuracy.
"""

from dataclasses import dataclass

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats, Mask, Pixels

SIDE = 384
SEA, TARMAC, FIELD = (28, 58, 74), (112, 110, 106), (84, 100, 62)
# One half of each outline, nose first, as (along, across) in units of half the length.
HULL = [(1, 0), (0.7, 0.17), (-0.9, 0.19), (-1, 0.13)]
AIRFRAME = [
    (1, 0),
    (0.8, 0.11),
    (0.25, 0.12),
    (-0.25, 0.95),
    (-0.4, 0.95),
    (-0.18, 0.12),
    (-0.7, 0.09),
    (-0.95, 0.38),
    (-1, 0),
]


def _noise(rng: np.random.Generator, finest: int, coarsest: int) -> Floats:
    """Smooth noise of unit deviation, with features between two sizes in pixels."""
    sizes = [size for size in (1, 2, 4, 8, 16, 32, 64, 128) if finest <= size <= coarsest]
    layers = [rng.standard_normal((SIDE // size + 1,) * 2, np.float32) * size**0.3 for size in sizes]
    total: Floats = np.sum([cv2.resize(layer, (SIDE, SIDE), interpolation=cv2.INTER_CUBIC) for layer in layers], 0)
    return total / total.std()


def _outline(kind: int, rng: np.random.Generator) -> NDArray[np.complex128]:
    if kind < 2:
        half = np.array([complex(*point) for point in (HULL, AIRFRAME)[kind]])
        return np.concatenate([half, half[::-1].conj()])
    angles = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    coast = sum(np.cos(k * angles + rng.uniform(0, 7)) * 0.25 / k for k in range(2, 12))
    return np.asarray(np.exp(1j * angles) * (0.7 if kind == 2 else 2 * (1 + coast)))


@dataclass(frozen=True)
class Scene:
    """Scene `number` is always the same picture. One in eight is empty."""

    number: int

    def draw(self) -> tuple[Pixels, Mask]:
        rng = np.random.default_rng(self.number)
        kind = self.number % 4
        ground = np.array((SEA, TARMAC, FIELD, SEA)[kind]) * rng.uniform(0.8, 1.2, 3) ** 0.5 * rng.uniform(0.8, 1.2)
        image = ground * (1 + rng.uniform(0.02, 0.06) * _noise(rng, 1, 128))[..., None]
        paint = np.array((96, 122, 70) if kind == 3 else (225, 222, 215)) * rng.uniform(0.85, 1.1)
        surface = paint * (1 + (0.2, 0.04, 0.06, 0.25)[kind] * _noise(rng, 2, 16))[..., None]
        cover = np.zeros((SIDE, SIDE), np.uint8)
        count = 0 if self.number % 8 == self.number // 8 % 4 + 4 else 1 if kind == 3 else rng.integers(1, 4)
        size = rng.uniform(22, 48)
        for cell in rng.permutation(4)[:count]:
            centre = SIDE * (0.3 + 0.3j + 0.4 * complex(*divmod(cell, 2))) + complex(*rng.uniform(-20, 20, 2))
            points = centre + size * np.exp(1j * rng.uniform(0, 7)) * _outline(kind, rng)
            cv2.fillPoly(cover, [np.column_stack([points.real, points.imag]).astype(np.int32)], 255, cv2.LINE_AA)
        alpha = cover[..., None] / 255
        image *= 1 - 0.55 * np.roll(alpha, (4, 3), (0, 1))
        image = cv2.GaussianBlur(image + alpha * (surface - image), (0, 0), 0.7)
        return image.clip(0, 255).astype(np.uint8), cover > 128

    def read(self) -> tuple[Pixels, None]:
        """As an unlabelled sample."""
        return self.draw()[0], None


def scenes(count: int, first: int = 0) -> list[Scene]:
    return [Scene(number) for number in range(first, first + count)]

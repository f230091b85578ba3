"""Random changes to a training pair, as far as a recipe asks for them."""

import cv2
import numpy as np

from edgesod.data.images import Floats, Pixels
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.training.recipes import Recipe


def _move(pair: tuple[Pixels, Pixels], size: tuple[int, int], recipe: Recipe, rng: np.random.Generator) -> list[Pixels]:
    """Zoom, turn, flip and shift in one warp. Overhead imagery has no up, so every flip and turn is a valid image."""
    target = np.array(size[::-1])
    source = np.rint(target * np.exp(rng.uniform(*np.log(recipe.zoom)))).astype(int)
    turn = np.radians(recipe.rotate_degrees) * rng.uniform(-1, 1) if rng.random() < recipe.rotate_share else 0.0
    flips = [rng.choice([-1, 1]), rng.choice([-1, 1]) if recipe.turns else 1]
    matrix = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * flips
    if recipe.turns and size[0] == size[1] and rng.random() < 0.5:
        matrix = matrix[::-1]
    # Whole-pixel shifts, so that a pair which is only flipped is not blurred.
    shift = np.rint((target - 1) / 2 - matrix @ (source - 1) / 2 + rng.uniform(-0.5, 0.5, 2) * abs(source - target))
    warp = np.column_stack([matrix, shift])
    return [
        np.asarray(cv2.warpAffine(resize(one, source[1], source[0]), warp, size[::-1], borderMode=cv2.BORDER_REFLECT))
        for one in pair
    ]


def _recolour(image: Pixels, recipe: Recipe, rng: np.random.Generator) -> Pixels:
    if rng.random() < recipe.blur_share:
        image = np.asarray(cv2.GaussianBlur(image, (5, 5), 0))
    if (sharpness := rng.uniform(*recipe.sharpness)) != 1:
        image = np.asarray(cv2.addWeighted(image, sharpness, cv2.GaussianBlur(image, (3, 3), 0), 1 - sharpness, 0))
    if (saturation := rng.uniform(*recipe.saturation)) != 1:
        image = np.asarray(
            cv2.transform(image, saturation * np.eye(3) + (1 - saturation) * np.array([0.299, 0.587, 0.114]))
        )
    contrast, brightness = np.exp(rng.normal(0, recipe.lighting, 2)) * rng.uniform(*recipe.tone, 2)
    gains = brightness * np.exp(rng.normal(0, recipe.lighting / 4, 3))
    grey = np.mean(cv2.mean(image)[:3])
    levels = ((np.arange(256)[:, None, None] - grey) * contrast + grey) * gains
    return np.asarray(cv2.LUT(image, np.rint(levels.clip(0, 255)).astype(np.uint8)))


def augment(
    rgb: Pixels, mask: Pixels, preprocessing: Preprocessing, recipe: Recipe, rng: np.random.Generator
) -> tuple[Floats, Floats]:
    """From an image and its mask in 0..255: the network's input, 3×H×W, and its soft mask in 0..1, 1×H×W."""
    image, mask = _move((rgb, mask), preprocessing.size, recipe, rng)
    soft = mask[None] * np.float32(1 / 255)
    specks = rng.integers(soft.size, size=round(recipe.label_noise * soft.size))
    soft.flat[specks] = rng.integers(2, size=len(specks))
    return preprocessing(_recolour(image, recipe, rng)), soft

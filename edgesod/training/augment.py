"""Random changes to a training pair, as far as a recipe asks for them."""

from dataclasses import replace
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats, Pixels
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.training.recipes import CROP_STEP, Recipe

Point = NDArray[Any]
Size = tuple[int, int]


def _centre(mask: Pixels, source: Point, target: Point, focus: float, rng: np.random.Generator) -> Point:
    """Where the window's middle falls in the zoomed image: anywhere that fits or, with `focus`, near an object."""
    slack, middle = abs(source - target) / 2, (source - 1) / 2
    if focus and rng.random() < focus and (pixels := np.flatnonzero(mask > 127)).size:
        on_object = np.array(np.unravel_index(rng.choice(pixels), mask.shape)[::-1]) * source / mask.shape[::-1]
        return np.clip(on_object + rng.uniform(-0.4, 0.4, 2) * target, middle - slack, middle + slack)
    return middle + rng.uniform(-1, 1, 2) * slack


def window_size(size: Size, recipe: Recipe, epoch: int) -> Size:
    """The part of the input that an epoch trains on. It grows late in the run, since large windows are dear."""
    first, last = (np.minimum(size, side) for side in recipe.crop)
    left = 1 - ((epoch + 1) / recipe.epochs) ** 3
    height, width = (last - CROP_STEP * np.rint((last - first) * left / CROP_STEP).astype(int)).tolist()
    return height, width


def _move(
    pair: tuple[Pixels, Pixels], whole: Size, size: Size, recipe: Recipe, rng: np.random.Generator
) -> list[Pixels]:
    """Zoom, turn, flip and crop in one warp. Overhead imagery has no up, so every flip and turn is a valid image."""
    source = np.rint(np.array(whole[::-1]) * np.exp(rng.uniform(*np.log(recipe.zoom)))).astype(int)
    target = np.array(size[::-1])
    turn = np.radians(recipe.rotate_degrees) * rng.uniform(-1, 1) if rng.random() < recipe.rotate_share else 0.0
    flips = np.array([rng.choice([-1, 1]), rng.choice([-1, 1]) if recipe.turns else 1])
    matrix = np.array([[np.cos(turn), -np.sin(turn)], [np.sin(turn), np.cos(turn)]]) * flips
    if recipe.turns and size[0] == size[1] and rng.random() < 0.5:
        matrix = matrix[::-1]
    # Whole-pixel shifts, so that a pair which is only flipped is not blurred.
    shift = np.rint((target - 1) / 2 - matrix @ _centre(pair[1], source, target, recipe.focus, rng))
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
    rgb: Pixels, mask: Pixels, preprocessing: Preprocessing, recipe: Recipe, rng: np.random.Generator, epoch: int = 0
) -> tuple[Floats, Floats]:
    """From an image and its mask in 0..255: the network's input, 3×H×W, and its soft mask in 0..1, 1×H×W."""
    height, width = window_size(preprocessing.size, recipe, epoch)
    image, mask = _move((rgb, mask), preprocessing.size, (height, width), recipe, rng)
    soft = mask[None] * np.float32(1 / 255)
    specks = rng.integers(soft.size, size=round(recipe.label_noise * soft.size))
    soft.flat[specks] = rng.integers(2, size=len(specks))
    return replace(preprocessing, height=height, width=width)(_recolour(image, recipe, rng)), soft

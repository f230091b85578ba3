"""The images on which a bundle is furthest from its float network, as small pictures for a page."""

from typing import Any

import cv2
import numpy as np

from edgesod.data.datasets import Sample
from edgesod.data.images import Pixels
from edgesod.data.preprocess import resize
from edgesod.evaluate.agreement import map_distance

COUNT, SIDE = 4, 224


class Worst:
    """A `Watch` for `measure_drift`."""

    def __init__(self) -> None:
        self._kept: dict[str, list[tuple[float, Sample, Pixels, Pixels]]] = {}

    def __call__(self, key: str, sample: Sample, expected: Pixels, actual: Pixels) -> None:
        distance = map_distance(expected, actual)
        ranked = sorted([*self._kept.get(key, []), (distance, sample, expected, actual)], key=lambda one: -one[0])
        self._kept[key] = ranked[:COUNT]

    def panels(self, key: str) -> list[dict[str, Any]]:
        """Each image's name and distance, and JPEGs of it, of its mask and of both maps."""
        panels = []
        for distance, sample, expected, actual in self._kept.get(key, []):
            rgb, mask = sample.read()
            height, width = (max(1, side * SIDE // max(expected.shape)) for side in expected.shape)
            views = {"Image": rgb[..., ::-1], "Mask": None if mask is None else mask * np.uint8(255)}
            pictures = {
                title: cv2.imencode(".jpg", resize(np.ascontiguousarray(view), height, width))[1].tobytes()
                for title, view in (views | {"Float": expected, "Bundle": actual}).items()
                if view is not None
            }
            panels += [{"name": sample.image.name, "distance": distance, "pictures": pictures}] * (distance > 0)
        return panels

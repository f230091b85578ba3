"""Metrics by object size and count, in the bins of the DAFNet paper, and by ORSI-4199's attribute folders."""

import bisect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import compress
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from edgesod.data.datasets import by_stem
from edgesod.data.images import Mask, list_images
from edgesod.errors import InputError, some
from edgesod.evaluate.metrics import ImageScore, summarise

SIZES = ("empty", "up to 1%", "1-10%", "10-20%", "20-30%", "30-40%", "over 40%")
SIZE_LIMITS = (0, 0.01, 0.1, 0.2, 0.3, 0.4)
COUNTS = ("0", "1", "2", "3", "4", "5 or more")

Attributes = Mapping[str, set[str]]


@dataclass(frozen=True)
class Traits:
    stem: str
    size: str
    count: str

    @classmethod
    def of(cls, path: Path, mask: Mask) -> "Traits":
        objects = cv2.connectedComponents(mask.view(np.uint8), connectivity=8)[0] - 1
        size = SIZES[bisect.bisect_left(SIZE_LIMITS, np.count_nonzero(mask) / mask.size)]
        return cls(path.stem.casefold(), size, COUNTS[min(objects, 5)])


def find_attributes(roots: Sequence[Path]) -> Attributes:
    """The stems in each `challenge/<attribute>/`, under the first of `roots` that has such a folder."""
    found = (child for root in roots for child in sorted(root.iterdir()) if child.name.lower() == "challenge")
    challenge = next(filter(Path.is_dir, found), None)
    attributes: dict[str, set[str]] = {}
    for folder in filter(Path.is_dir, sorted(challenge.iterdir()) if challenge else ()):
        for place in (folder, *filter(Path.is_dir, folder.iterdir())):
            attributes.setdefault(folder.name, set()).update(by_stem(list_images(place)))
    return attributes


def summarise_groups(scores: Sequence[ImageScore], traits: Sequence[Traits], attributes: Attributes) -> dict[str, Any]:
    """Per table and row, the metrics of its images. A row without images is left out."""
    for name, stems in attributes.items():
        if unknown := sorted(stems - {one.stem for one in traits}):
            raise InputError(
                f"The attribute folder {name} has images that are not among those scored: {some(unknown)}."
            )
    tables = {
        "size": {size: [one.size == size for one in traits] for size in SIZES},
        "count": {count: [one.count == count for one in traits] for count in COUNTS},
        "attribute": {name: [one.stem in stems for one in traits] for name, stems in attributes.items()},
    }
    return {
        title: {row: summarise(list(compress(scores, members))) for row, members in rows.items() if any(members)}
        for title, rows in tables.items()
        if rows
    }

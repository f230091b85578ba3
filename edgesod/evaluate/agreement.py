"""Do two networks find the same objects? This needs no labels, and sees what the S-measure barely does.

Masks are the saved 8-bit maps at probability 0.5, never stretched. docs/export.md gives the measurements behind the
thresholds.
"""

from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from edgesod.data.images import Floats, Pixels

#: An object is a connected part of a mask that covers at least this share of its image.
MIN_AREA = 2e-4
#: A map has an object if it reaches this level in it, and lacks it if it stays under the other. Between is doubt.
SURE, ABSENT = 192, 64
#: Generated scenes have no doubtful objects, so even badly clipped ranges keep most of their masks.
MIN_OVERLAP, MIN_GENERATED_OVERLAP = 0.9, 0.97
#: Shares of the images: those that gain or lose an object, beyond the first, and empty ones that gain one. Objects are
#: not counted, since a row of doubtful cars comes and goes as one.
MAX_CHANGED, MAX_INVENTED = 0.03, 0.005


def distances(expected: Floats, actual: Floats) -> Floats:
    """Per image, 1 − the soft overlap of two probability maps. The floor keeps an empty scene's noise small."""
    pixels = (1, 2, 3)
    area = np.maximum(expected, actual).sum(pixels) + 1e-3 * expected[0].size
    return np.asarray(np.nan_to_num(np.abs(expected - actual).sum(pixels) / area, nan=1.0))


def map_distance(expected: Pixels, actual: Pixels) -> float:
    """`distances` for two saved maps."""
    first, second = (np.divide(one[None, None], 255, dtype=np.float32) for one in (expected, actual))
    return float(distances(first, second)[0])


def _objects_missing(saliency: Pixels, other: Pixels) -> tuple[int, int]:
    """How many objects `saliency` has, and how many of them `other` lacks."""
    x, y, width, height = cv2.boundingRect(mask := (saliency >= 128).view(np.uint8))
    if not width:
        return 0, 0
    box = slice(y, y + height), slice(x, x + width)
    count, labels, stats, _ = cv2.connectedComponentsWithStats(mask[box])
    sure, seen = (
        np.bincount(labels[pixels[box] >= level].astype(int), minlength=count) > 0
        for pixels, level in ((saliency, SURE), (other, ABSENT))
    )
    objects = (sure & (stats[:, cv2.CC_STAT_AREA] >= MIN_AREA * saliency.size))[1:]
    return int(objects.sum()), int((objects & ~seen[1:]).sum())


@dataclass
class Agreement:
    images: int = 0
    overlap_sum: float = 0.0
    objects: int = 0
    gained: int = 0
    lost: int = 0
    changed_images: int = 0
    invented_in_empty: int = 0
    #: Images with NaN or infinity in their map.
    not_finite: int = 0

    def add(self, reference: Pixels, candidate: Pixels) -> None:
        first, second, slack = reference >= 128, candidate >= 128, MIN_AREA * reference.size
        self.images += 1
        self.overlap_sum += float(
            (np.count_nonzero(first & second) + slack) / (np.count_nonzero(first | second) + slack)
        )
        objects, lost = _objects_missing(reference, candidate)
        self.objects += objects
        self.lost += lost
        self.gained += (gained := _objects_missing(candidate, reference)[1])
        self.changed_images += bool(gained or lost)
        self.invented_in_empty += bool(gained and reference.max() < ABSENT)

    def summary(self, min_overlap: float = MIN_OVERLAP) -> dict[str, Any]:
        overlap = self.overlap_sum / self.images
        holds = (
            overlap >= min_overlap
            and self.changed_images <= 1 + MAX_CHANGED * self.images
            and self.invented_in_empty <= MAX_INVENTED * self.images
            and not self.not_finite
        )
        counts = {key: value for key, value in vars(self).items() if key not in ("images", "overlap_sum")}
        return {"holds": holds, "overlap": overlap, **counts}

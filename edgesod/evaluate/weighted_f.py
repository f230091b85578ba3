"""The weighted F-measure of Margolin, Zelnik-Manor and Tal (CVPR 2014), with β = 1.

A miss is forgiven in part if its neighbours were hit, and a false alarm weighs up to double far from any object.
The definition copies each background pixel's error from its nearest object pixel, but that copy is only ever read
through a 7×7 blur centred on an object. So it is made for a ring of three pixels, not for the whole image.
"""

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Pixels

RADIUS = 3
REACH = 4  # a ring pixel's nearest object is at most 3√2 away
#: Beyond this many pixels from an object, a false alarm's weight is 2 to within 1e-6.
FAR = 100
# Nearest first. Ties go left, then up, as in SciPy's distance transform, which the usual evaluators call.
_OFFSETS = sorted(
    ((dy, dx) for dy in range(-REACH, REACH + 1) for dx in range(-REACH, REACH + 1) if dy or dx),
    key=lambda offset: (offset[0] ** 2 + offset[1] ** 2, offset[1], offset[0]),
)


def _around(mask: Pixels, margin: int) -> tuple[slice, slice]:
    x, y, width, height = cv2.boundingRect(mask)
    return slice(max(y - margin, 0), y + height + margin), slice(max(x - margin, 0), x + width + margin)


def _missed(saliency: Pixels, values: NDArray[np.float64], mask: Pixels) -> float:
    ring = cv2.dilate(mask, np.ones((2 * RADIUS + 1,) * 2, np.uint8)) > mask
    pending = np.flatnonzero(np.pad(ring, REACH))
    inside = np.pad(mask, REACH).view(np.bool_)
    error = np.pad(cv2.LUT(saliency, (1 - values).astype(np.float32)), REACH)
    flat_inside, flat_error = inside.ravel(), error.ravel()
    for dy, dx in _OFFSETS:
        if not pending.size:
            break
        source = pending + dy * inside.shape[1] + dx
        hit = flat_inside[source]
        flat_error[pending[hit]] = flat_error[source[hit]]
        pending = pending[~hit]
    blurred = cv2.GaussianBlur(error, (2 * RADIUS + 1,) * 2, 5)
    return float(np.minimum(error[inside], blurred[inside]).sum(dtype=np.float64))


def _false_alarms(saliency: Pixels, values: NDArray[np.float64], mask: Pixels) -> float:
    alarms = (saliency >= np.searchsorted(values, 0, "right")) & (mask == 0)
    near = _around(mask, FAR)
    distance = cv2.distanceTransform(1 - mask[near], cv2.DIST_L2, cv2.DIST_MASK_PRECISE)[alarms[near]]
    distance = np.sqrt(np.rint(np.square(distance)))  # OpenCV's last bit can differ from one call to the next
    return float(
        2 * values[saliency[alarms]].sum() - (values[saliency[near][alarms[near]]] * np.exp2(distance / -5)).sum()
    )


def weighted_f(saliency: Pixels, values: NDArray[np.float64], mask: Pixels) -> float:
    """`values` gives each level of `saliency` its value in 0..1; `mask` is 0 or 1, and not empty."""
    box = _around(mask, RADIUS)
    objects = cv2.countNonZero(mask)
    hit = objects - _missed(saliency[box], values, mask[box])
    return max(0.0, 2 * hit / (objects + hit + _false_alarms(saliency, values, mask)))

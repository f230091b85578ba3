"""The published salient-object metrics, on 8-bit maps.

A map has 256 levels, so every metric but weighted F is a function of how often each level falls on object and on
background, per quadrant around the objects' centroid. Pixels are counted once and the rest is arithmetic on those
counts. docs/metrics.md states the conventions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Mask, Pixels
from edgesod.data.preprocess import resize
from edgesod.evaluate.weighted_f import weighted_f

Vector = NDArray[np.float64]

EPS = float(np.finfo(np.float64).eps)
BETA_SQUARED = 0.3
THRESHOLDS = np.arange(256) / 255
LABELS = {
    "s_measure": "S-measure",
    "mae": "MAE",
    "max_f": "max F",
    "mean_f": "mean F",
    "adaptive_f": "adaptive F",
    "weighted_f": "weighted F",
    "max_e": "max E",
    "mean_e": "mean E",
    "adaptive_e": "adaptive E",
}


@dataclass(frozen=True)
class ImageScore:
    """The curves hold one value per threshold k/255, then one for the adaptive threshold."""

    s_measure: float
    mae: float
    weighted_f: float
    precision: Vector
    recall: Vector
    f: Vector
    e: Vector
    empty: bool


def _count(saliency: Pixels, mask: Pixels) -> Vector:
    """2×256: pixels of each level on background, and on objects."""
    if not saliency.size:
        return np.zeros((2, 256))
    # calcHist counts in float32, which is exact up to 2**24.
    rows = max(1, (1 << 24) // saliency.shape[1])
    bands = [[mask[top : top + rows], saliency[top : top + rows]] for top in range(0, len(mask), rows)]
    return np.sum([cv2.calcHist(band, [0, 1], None, [2, 256], [0, 2, 0, 256]) for band in bands], 0, dtype=np.float64)


def _quadrants(saliency: Pixels, mask: Pixels) -> Vector:
    """4×2×256 counts, cut just after the centroid. Halves round up, which the published figures depend on."""
    per_row, per_column = (cv2.reduce(mask, axis, cv2.REDUCE_SUM, dtype=cv2.CV_32S).ravel() for axis in (1, 0))
    y, x = (int(n @ np.arange(n.size) / max(int(n.sum()), 1) + 1.5) for n in (per_row, per_column))
    cuts = [(rows, columns) for rows in (slice(y), slice(y, None)) for columns in (slice(x), slice(x, None))]
    return np.stack([_count(saliency[cut], mask[cut]) for cut in cuts])


def _object_similarity(counts: Vector, values: Vector) -> float:
    n = counts.sum()
    mean = counts @ values / n
    deviation = np.sqrt(counts @ (values - mean) ** 2 / max(n - 1, 1))
    return float(2 * mean / (mean**2 + 1 + deviation + EPS))


def _region_similarity(counts: Vector, values: Vector) -> float:
    n, objects, both = counts.sum(), counts[1].sum(), counts.sum(0)
    x, y = both @ values / n, objects / n
    flat = np.count_nonzero(both) == 1
    variances = ((0 if flat else both @ (values - x) ** 2) + objects * (1 - y)) / (n - 1 + EPS)
    covariance = 0 if flat or objects in (0, n) else counts[1] @ (values - x) / (n - 1 + EPS)
    alpha, beta = 4 * x * y * covariance, (x**2 + y**2) * variances
    return float(alpha / (beta + EPS)) if alpha else float(beta == 0)


def _s_measure(quadrants: Vector, values: Vector) -> float:
    background, objects = counts = quadrants.sum(0)
    n = counts.sum()
    share, mean = objects.sum() / n, counts.sum(0) @ values / n
    if share in (0, 1):
        return float(mean if share else 1 - mean)
    whole = share * _object_similarity(objects, values) + (1 - share) * _object_similarity(background, 1 - values)
    regions = sum(q.sum() / n * _region_similarity(q, values) for q in quadrants if q.any())
    return max(0.0, float(whole + regions) / 2)


def _from_level(counts: Vector, first_level: NDArray[np.intp]) -> Vector:
    """2×T: false and true positives when levels from each `first_level` up count as object."""
    return np.pad(counts[:, ::-1].cumsum(1)[:, ::-1], ((0, 0), (0, 1)))[:, first_level]


def _e_measure(false: Vector, true: Vector, objects: float, n: float) -> Vector:
    found = false + true
    if objects in (0, n):
        return (found if objects else n - found) / (n - 1 + EPS)
    total = np.zeros_like(found)
    for pixels, in_map, in_mask in (
        (true, 1, 1),
        (false, 1, 0),
        (objects - true, 0, 1),
        (n - objects - false, 0, 0),
    ):
        a, b = in_map - found / n, in_mask - objects / n
        total += pixels * (2 * a * b / (a**2 + b**2 + EPS) + 1) ** 2 / 4
    return total / (n - 1 + EPS)


def score_image(saliency: Pixels, mask: Mask) -> ImageScore:
    """Score one map at its mask's size, after the min-max stretch that the published metrics include."""
    saliency, truth = resize(saliency, *mask.shape), mask.view(np.uint8)
    quadrants = _quadrants(saliency, truth)
    counts = quadrants.sum(0)
    n, objects = counts.sum(), counts[1].sum()
    low, high = np.flatnonzero(counts.sum(0))[[0, -1]]
    values = np.clip((np.arange(256) - low) / (high - low), 0, 1) if high > low else THRESHOLDS
    adaptive = float(2 * counts.sum(0) @ values / n)

    false, true = _from_level(counts, np.searchsorted(values, np.append(THRESHOLDS, min(adaptive, 1)), "left"))
    precision, recall = true / np.maximum(false + true, 1), true / max(objects, 1)
    false, true = _from_level(counts, np.searchsorted(values, np.append(THRESHOLDS, adaptive), "right"))
    return ImageScore(
        s_measure=_s_measure(quadrants, values),
        mae=float((counts[0] @ values + counts[1] @ (1 - values)) / n),
        weighted_f=weighted_f(saliency, values, truth) if objects else 0.0,
        precision=precision,
        recall=recall,
        f=(1 + BETA_SQUARED) * precision * recall / np.maximum(BETA_SQUARED * precision + recall, EPS),
        e=_e_measure(false, true, objects, n),
        empty=not objects,
    )


def summarise(scores: Sequence[ImageScore], curves: bool = False) -> dict[str, Any]:
    """The metrics in `LABELS` for a set of images. Curves are averaged over images before their maximum is taken."""

    def mean(field: str) -> Any:
        return np.mean([getattr(score, field) for score in scores], axis=0)

    values = {name: mean(name) for name in ("s_measure", "mae", "weighted_f")}
    for name in "fe":
        curve = mean(name)
        values |= {f"max_{name}": curve[:-1].max(), f"mean_{name}": curve[:-1].mean(), f"adaptive_{name}": curve[-1]}
    summary: dict[str, Any] = {name: float(values[name]) for name in LABELS}
    summary |= {"images": len(scores), "empty_masks": sum(score.empty for score in scores)}
    if curves:
        summary["curves"] = {name: mean(name)[:-1].tolist() for name in ("precision", "recall", "f", "e")}
    return summary

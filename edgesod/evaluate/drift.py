"""What a graph loses against the float network, measured on the very maps that `predict` writes, and the verdict."""

from collections.abc import Callable, Mapping, Sequence
from itertools import compress
from typing import Any, Protocol

import numpy as np

from edgesod.data.generated import Scene
from edgesod.data.images import Mask, Pixels, to_map
from edgesod.evaluate.agreement import MIN_GENERATED_OVERLAP, MIN_OVERLAP, Agreement
from edgesod.evaluate.metrics import ImageScore, score_image, summarise
from edgesod.progress import track
from edgesod.runtime.overlap import chunks
from edgesod.runtime.predictor import Predictor

#: With fewer labelled images than this, a bootstrap interval is too narrow to trust.
MIN_LABELLED = 30
#: Objects that cover under this share of their image are small.
SMALL = 0.01
#: Best first.
VERDICTS = ("within", "unconfirmed", "over")

Drift = dict[str, Any]


class Readable(Protocol):
    def read(self) -> tuple[Pixels, Mask | None]: ...


#: Is shown a candidate's name, a sample, and the maps of the reference and of the candidate.
Watch = Callable[[str, Any, Pixels, Pixels], None]


class OverBudgetError(Exception):
    """The export was judged and failed, so no bundle was written. `manifest` holds the figures."""

    def __init__(self, message: str, manifest: dict[str, Any]) -> None:
        super().__init__(message)
        self.manifest = manifest


def paired_interval(differences: Sequence[float]) -> list[float]:
    """A 95% bootstrap interval for the mean. A few images carry most of a drop, so it is far from normal."""
    rng, values = np.random.default_rng(0), np.asarray(differences)
    means = [rng.choice(values, len(values)).mean() for _ in range(4000)]
    return [float(bound) for bound in np.percentile(means, [2.5, 97.5])]


def _drop(drops: Sequence[float]) -> dict[str, Any]:
    return {"drop": float(np.mean(drops)), "interval": paired_interval(drops)}


def _accuracy(reference: list[ImageScore], candidate: list[ImageScore], small: list[bool]) -> dict[str, Any] | None:
    if not reference:
        return None
    drops = [before.s_measure - after.s_measure for before, after in zip(reference, candidate, strict=True)]
    return {
        "float": summarise(reference),
        "exported": summarise(candidate),
        **_drop(drops),
        "small": {"images": sum(small), **_drop(list(compress(drops, small)))} if any(small) else None,
    }


def curves_of(scores: Sequence[ImageScore]) -> dict[str, list[float]]:
    curves = summarise(scores, curves=True)["curves"] if scores else {}
    return {key: np.round(values, 4).tolist() for key, values in curves.items() if key != "e"}


def measure_drift(
    reference: Predictor, candidates: Mapping[str, Predictor], samples: Sequence[Readable], watch: Watch | None = None
) -> dict[str, Drift]:
    """For each candidate: its `agreement` with the reference and, with masks, its `accuracy` and `curves`."""
    agreements = {key: Agreement() for key in candidates}
    scores: dict[str | None, list[ImageScore]] = {key: [] for key in (None, *candidates)}
    small: list[bool] = []
    min_overlap = MIN_GENERATED_OVERLAP if all(isinstance(sample, Scene) for sample in samples) else MIN_OVERLAP
    # Several images in a row per network, since each runtime's threads linger after it runs.
    for chunk in chunks(track(samples, "validating"), max(8 // reference.batch, 1) * reference.batch):
        images, masks = zip(*(sample.read() for sample in chunk), strict=True)
        expected = [to_map(probability) for probability in reference.predict_batch(images)]
        maps: dict[str | None, list[Pixels]] = {None: expected}
        for key, candidate in candidates.items():
            probabilities = candidate.predict_batch(images)
            agreements[key].not_finite += sum(not np.isfinite(probability).all() for probability in probabilities)
            maps[key] = [to_map(probability) for probability in probabilities]
            for sample, before, after in zip(chunk, expected, maps[key], strict=True):
                agreements[key].add(before, after)
                if watch:
                    watch(key, sample, before, after)
        for owner, own in maps.items():
            scores[owner] += [score_image(one, mask) for one, mask in zip(own, masks, strict=True) if mask is not None]
        small += [0 < int(np.count_nonzero(mask)) < SMALL * mask.size for mask in masks if mask is not None]
    return {
        key: {
            "images": len(samples),
            "agreement": agreements[key].summary(min_overlap),
            "accuracy": _accuracy(scores[None], scores[key], small),
            "curves": curves_of(scores[key]),
        }
        for key in candidates
    }


def has_labels(drift: Drift) -> bool:
    return drift["accuracy"] is not None and drift["accuracy"]["float"]["images"] >= MIN_LABELLED


def verdict(drift: Drift, max_drop: float) -> str:
    if not drift["agreement"]["holds"]:
        return "over"
    if not has_labels(drift):
        return "unconfirmed"
    low, high = drift["accuracy"]["interval"]
    return "over" if low > max_drop else "within" if high <= max_drop else "unconfirmed"

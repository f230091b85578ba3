"""`edgesod eval`: the metrics of a bundle, or of anyone's saved maps."""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path
from typing import Any

from edgesod.data.datasets import Sample, open_dataset, pair_by_stem
from edgesod.data.images import Mask, Pixels, read_map, read_mask, to_map
from edgesod.data.sources import Reading
from edgesod.data.tiles import Tiling
from edgesod.errors import InputError
from edgesod.evaluate.groups import Attributes, Traits, find_attributes, summarise_groups
from edgesod.evaluate.metrics import ImageScore, score_image, summarise
from edgesod.files import PathLike
from edgesod.progress import track

Scored = tuple[ImageScore, Traits | None]


def _score(path: Path, saliency: Pixels, mask: Mask, groups: bool) -> Scored:
    return score_image(saliency, mask), Traits.of(path, mask) if groups else None


def _report(scored: Sequence[Scored], curves: bool, attributes: Attributes) -> dict[str, Any]:
    scores, traits = [score for score, _ in scored], [one for _, one in scored if one]
    return summarise(scores, curves) | ({"groups": summarise_groups(scores, traits, attributes)} if traits else {})


def evaluate_maps(maps: PathLike, masks: PathLike, curves: bool = False, groups: bool = False) -> dict[str, Any]:
    """Score the map of the same stem for every mask.

    `curves` adds precision, recall, F and E per threshold, and `groups` the metrics by size, count and attribute.
    """
    pairs = pair_by_stem(Path(masks), Path(maps), "map")
    above = Path(masks).resolve().parents
    attributes = find_attributes(above[:2]) if groups and above[0].name.lower().startswith("test") else {}
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        scored = pool.map(lambda pair: _score(pair[0], read_map(pair[1]), read_mask(pair[0]), groups), pairs)
        return _report(list(track(scored, "scoring", len(pairs))), curves, attributes)


def evaluate_bundle(
    bundle: PathLike,
    data: PathLike,
    split: str | None = None,
    curves: bool = False,
    groups: bool = False,
    threads: int | None = None,
    backend: str | None = None,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
) -> dict[str, Any]:
    """Score the maps that `predict` would write: for the test split by default, or all of `data` if it has none."""
    from edgesod.bundle import open_bundle
    from edgesod.runtime.overlap import chunks, overlapped
    from edgesod.runtime.predictor import load

    samples = open_dataset(data, Reading.of(bands, range)).split(split)
    attributes = find_attributes([Path(data)]) if groups and split in (None, "test") else {}
    if unlabelled := [sample.image for sample in samples if sample.mask is None]:
        raise InputError(f"Scoring needs a mask for {unlabelled[0]}. Put them in images/ and masks/.")
    predictor = load(bundle, threads, backend, throughput=True)

    def score(chunk: list[Sample]) -> list[Scored]:
        patches, masks = zip(*(sample.patch() for sample in chunk), strict=True)
        maps = map(to_map, predictor.predict_patches(patches, Tiling()))
        return [_score(sample.image, one, mask, groups) for sample, one, mask in zip(chunk, maps, masks, strict=True)]

    batches = overlapped(score, chunks(track(samples, "scoring"), predictor.batch), predictor.workers, 2)
    scored = list(chain.from_iterable(batches))
    return {"model": str(open_bundle(bundle)), "backend": predictor.runs_on, **_report(scored, curves, attributes)}

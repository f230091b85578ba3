"""`edgesod eval`: the metrics of a bundle, or of anyone's saved maps."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from edgesod.data.datasets import open_dataset, pair_by_stem
from edgesod.data.images import read_map, read_mask, to_map
from edgesod.errors import InputError
from edgesod.evaluate.metrics import ImageScore, score_image, summarise
from edgesod.files import PathLike
from edgesod.progress import track


def _score_files(pair: tuple[Path, Path]) -> ImageScore:
    return score_image(read_map(pair[1]), read_mask(pair[0]))


def evaluate_maps(maps: PathLike, masks: PathLike, curves: bool = False) -> dict[str, Any]:
    """Score the map of the same stem for every mask. `curves` adds precision, recall, F and E per threshold."""
    pairs = pair_by_stem(Path(masks), Path(maps), "map")
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 8)) as pool:
        return summarise(list(track(pool.map(_score_files, pairs), "scoring", len(pairs))), curves)


def evaluate_bundle(
    bundle: PathLike, data: PathLike, split: str | None = None, curves: bool = False, threads: int | None = None
) -> dict[str, Any]:
    """Score the maps that `predict` would write: for the test split by default, or all of `data` if it has none."""
    from edgesod.bundle import open_bundle
    from edgesod.runtime.predictor import chunks, load

    samples = open_dataset(data).split(split)
    predictor = load(bundle, threads)
    scores = []
    for chunk in chunks(track(samples, "scoring"), predictor.batch):
        images, masks = zip(*(sample.read() for sample in chunk), strict=True)
        for sample, probability, mask in zip(chunk, predictor.predict_batch(images), masks, strict=True):
            if mask is None:
                raise InputError(f"Scoring needs a mask for {sample.image}. Put them in images/ and masks/.")
            scores.append(score_image(to_map(probability), mask))
    return {"model": str(open_bundle(bundle)), **summarise(scores, curves)}

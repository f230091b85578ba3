"""`edgesod predict`. docs/scenes.md is its manual."""

import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from edgesod import __version__
from edgesod.bundle import open_bundle
from edgesod.data.sources import Reading
from edgesod.data.tiles import Tiling
from edgesod.errors import InputError, require_between
from edgesod.field.plan import Settings, make_plan
from edgesod.field.results import Products
from edgesod.field.work import Clocked, Tally, Worker
from edgesod.files import PathLike, remove_abandoned
from edgesod.runtime.engines import choose_backend
from edgesod.runtime.predictor import load


def predict_files(
    bundle: PathLike,
    inputs: PathLike | Iterable[PathLike],
    out: PathLike,
    threads: int | None = None,
    backend: str | None = None,
    *,
    write: str | Sequence[str] = Products.kinds,
    threshold: float = Products.threshold,
    tile: int | None = None,
    overlap: float = Tiling.overlap,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    live: bool = False,
    frames: int | None = None,
) -> dict[str, Any]:
    """Write results into `out` for each image, scene and video of `inputs` and of its folders, or for one camera.

    Results that are up to date are kept, outdated ones are replaced, and no other file ever is. Inputs that cannot
    be read are skipped and listed as `failed`.
    """
    began, folder = time.perf_counter(), Path(out)
    require_between("--frames", 1 if frames is None else frames, 1, 10**9)
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{out} is a file. Choose a folder for --out.")
    products = Products(tuple(dict.fromkeys(write.split(",") if isinstance(write, str) else write)), threshold)
    reading, tiling, opened = Reading.of(bands, range), Tiling(tile, overlap), open_bundle(bundle)
    runs_on = choose_backend(opened, backend)
    settings = Settings(f"{opened.identity} {runs_on} {__version__}", reading, tiling, products)
    plan = make_plan(
        inputs if isinstance(inputs, Iterable) and not isinstance(inputs, str) else [inputs], folder, settings
    )
    lone = not plan.films and [job.tiled for job in plan.images] == [False]
    predictor = load(bundle, threads, runs_on, throughput=not lone)
    predictor.backend = clock = Clocked(predictor.backend)
    worker = Worker(predictor, settings, tally := Tally(failed=plan.failed, done_before=plan.done))
    remove_abandoned(folder)
    try:
        worker.images(plan.images)
        for film in plan.films:
            try:
                worker.film(film, live, frames)
            except InputError as error:
                tally.failed.append(str(error))
    except OSError as error:  # the disk is full or gone, so the next file would fail too
        tally.failed.append(f"Cannot write {error.filename or out}: {error.strerror or error}. Run again to go on.")
    if tally.failed and not tally.sides and not tally.done_before:
        raise InputError("\n".join(sorted(tally.failed)))
    return {
        "model": str(opened),
        "backend": predictor.runs_on,
        "out": str(out),
        "written": len(tally.sides),
        "one_pass": tally.sides.count(0),
        "tiled": len(tally.sides) - tally.sides.count(0),
        "tile": max(tally.sides, default=0),
        "up_to_date": tally.done_before,
        "scenes": sorted(tally.scenes, key=lambda scene: scene["input"]),
        "videos": tally.videos,
        "failed": sorted(tally.failed),
        "seconds": time.perf_counter() - began,
        "inference_seconds": clock.seconds,
    }

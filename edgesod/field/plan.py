"""What a call of predict has to do. Nothing is written unless no result would destroy another file."""

import os
from collections.abc import Iterable
from contextlib import closing
from dataclasses import dataclass, field
from datetime import datetime, timezone
from pathlib import Path

from edgesod.data.images import SUFFIXES, list_images
from edgesod.data.sources import Reading, Source, open_source
from edgesod.data.tiles import Tiling
from edgesod.data.video import VIDEO_SUFFIXES, live_name
from edgesod.errors import InputError
from edgesod.field.results import Products
from edgesod.field.stamps import Stamp
from edgesod.files import PathLike


@dataclass(frozen=True)
class Settings:
    """All that decides a result, besides its input."""

    network: str
    reading: Reading
    tiling: Tiling
    products: Products


@dataclass(frozen=True)
class Job:
    """An image, or a frame that is in memory."""

    source: Path | Source
    paths: dict[str, Path]
    stamp: Stamp
    tiled: bool
    notes: dict[str, object] = field(default_factory=dict)


@dataclass(frozen=True)
class Film:
    """A video file, or by its name a camera or stream. Each frame's results go into `folder`."""

    source: Path | str
    folder: Path
    stamp: Stamp


@dataclass
class Plan:
    images: list[Job] = field(default_factory=list)
    films: list[Film] = field(default_factory=list)
    #: Images whose results are up to date.
    done: int = 0
    failed: list[str] = field(default_factory=list)


def _files(inputs: Iterable[Path], out: Path) -> list[Path]:
    files: dict[Path, Path] = {}
    for source in inputs:
        if not source.exists():
            raise InputError(f"There is no file or folder {source}.")
        found = list_images(source, SUFFIXES + VIDEO_SUFFIXES) if source.is_dir() else [source]
        if source.is_dir() and source.resolve() == out.resolve():
            found = [path for path in found if not Stamp.on(path)]
        if not found:
            raise InputError(f"There are no images or videos in {source}.")
        files |= {path.parent.resolve() / path.name: path for path in found}
    return list(files.values())


def _prepare(path: Path, out: Path, settings: Settings) -> Job | Film:
    stamp = Stamp.of_input(path, (settings.network, settings.reading, settings.tiling, settings.products.threshold))
    if path.suffix.lower() in VIDEO_SUFFIXES:
        return Film(path, out / path.stem, stamp)
    with closing(open_source(path, settings.reading)) as source:
        paths = settings.products.paths(out, path.stem, source.place is not None)
        try:
            return Job(path, paths, stamp, bool(settings.tiling.side(source.shape)))
        except InputError as error:
            raise InputError(f"{path}: {error}") from error


def _check_film(film: Film) -> None:
    if film.folder.exists() and not film.folder.is_dir():
        raise InputError(f"The results of {film.source} would replace {film.folder}. Choose another --out.")
    for result in film.folder.glob("[0-9]*"):
        film.stamp.is_done(result, film.source)


def make_plan(inputs: Iterable[PathLike], out: Path, settings: Settings) -> Plan:
    plan, named = Plan(), {os.fspath(source): live_name(source) for source in inputs}
    if not named:
        raise InputError("Name an image, a folder, a video or a camera to predict on.")
    if any(named.values()) and len(named) > 1:
        raise InputError("A camera or stream does not end, so it must be the only input.")
    for source, name in named.items():
        if name:
            folder = out / f"{name}-{datetime.now(timezone.utc):%Y%m%dT%H%M%S.%fZ}"
            return Plan(films=[Film(source, folder, Stamp.of_stream(folder.name))])
    files = _files(map(Path, named), out)
    originals, claimed = {path.resolve() for path in files}, dict[str, Path]()
    for path in files:
        try:
            job = _prepare(path, out, settings)
        except InputError as error:
            plan.failed.append(str(error))
            continue
        for result in [job.folder] if isinstance(job, Film) else job.paths.values():
            if (other := claimed.setdefault(result.name.casefold(), path)) != path:
                raise InputError(f"{other} and {path} would both give {result.name}, by the same stem. Rename one.")
            if result.resolve() in originals:
                raise InputError(f"The result of {path} would replace the input {result}. Choose another --out.")
        if isinstance(job, Film):
            _check_film(job)
            plan.films.append(job)
        elif all([job.stamp.is_done(result, path) for result in job.paths.values()]):  # noqa: C419 (each is checked)
            plan.done += 1
        else:
            plan.images.append(job)
    return plan

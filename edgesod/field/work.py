"""Carrying out jobs. Each thread decodes, infers and writes on its own, so the three overlap."""

import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

from edgesod.data.images import Floats
from edgesod.data.sources import EVERYTHING, Frame, Source, open_source
from edgesod.data.video import Newest, Shot, Video
from edgesod.errors import InputError
from edgesod.field.plan import Film, Job, Settings
from edgesod.field.results import write_results
from edgesod.files import remove_abandoned
from edgesod.progress import track
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.overlap import chunks, overlapped
from edgesod.runtime.predictor import Predictor
from edgesod.runtime.tiling import Strip


class Clocked:
    """A backend that adds up the time during which at least one thread is in it."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self.input_shape = backend, backend.input_shape
        self._lock, self._inside, self.seconds = threading.Lock(), 0, 0.0

    def _count(self, change: int) -> None:
        with self._lock:
            if not self._inside or not self._inside + change:
                self.seconds -= change * time.perf_counter()
            self._inside += change

    def __call__(self, batch: Floats) -> Floats:
        self._count(1)
        try:
            return self._backend(batch)
        finally:
            self._count(-1)


@dataclass
class Tally:
    """Threads only append."""

    #: For each image or frame that was written: its tiles' side, or 0.
    sides: list[int] = field(default_factory=list)
    scenes: list[dict[str, Any]] = field(default_factory=list)
    videos: list[dict[str, Any]] = field(default_factory=list)
    failed: list[str] = field(default_factory=list)
    done_before: int = 0


class Worker:
    def __init__(self, predictor: Predictor, settings: Settings, tally: Tally) -> None:
        self.predictor, self.settings, self.tally = predictor, settings, tally

    def _write(self, job: Job, source: Source, strips: Iterable[Strip]) -> None:
        write_results(strips, source, job.paths, self.settings.products, job.stamp, job.notes)
        self.tally.sides.append(side := self.settings.tiling.side(source.shape))
        if source.facts:
            self.tally.scenes.append({"input": str(job.source), "tile": side, **source.facts})

    def _do(self, jobs: Sequence[Job], workers: int = 1) -> None:
        """One batch. An input that fails is noted, and the rest goes on."""

        def note(job: Job, error: InputError) -> None:
            name = job.source if isinstance(job.source, Path) else job.paths[min(job.paths)].parent
            self.tally.failed.append(str(error) if str(name) in str(error) else f"{name}: {error}")

        with ExitStack() as sources:
            small = []
            for job in jobs:
                try:
                    source = (
                        open_source(job.source, self.settings.reading) if isinstance(job.source, Path) else job.source
                    )
                    sources.enter_context(closing(source))
                    if job.tiled:
                        with closing(self.predictor.strips(source, self.settings.tiling, workers)) as strips:
                            self._write(job, source, strips)
                    else:
                        small.append((job, source, source.read(EVERYTHING)))
                except InputError as error:
                    note(job, error)
            maps = self.predictor.predict_patches([patch for *_, patch in small], self.settings.tiling)
            for (job, source, patch), probability in zip(small, maps, strict=True):
                try:
                    self._write(job, source, [Strip(0, probability, *patch)])
                except InputError as error:
                    note(job, error)

    def _do_all(self, jobs: Iterable[Job], ahead: int) -> None:
        for _ in overlapped(self._do, chunks(jobs, self.predictor.batch), self.predictor.workers, ahead):
            pass

    def images(self, jobs: Sequence[Job]) -> None:
        """Small images share the threads. A large one has them all for its tiles, so that only one is in memory."""
        self._do_all(track([job for job in jobs if not job.tiled], "predicting"), 2 * self.predictor.workers)
        for job in track([job for job in jobs if job.tiled], "predicting in tiles"):
            self._do([job], self.predictor.workers)

    def film(self, film: Film, live: bool, limit: int | None) -> None:
        """A live source is asked for a frame only when a thread is free, and an interrupt is its normal end."""
        video, before = Video(film.source), len(self.tally.sides)
        newest = Newest(video) if live or not video.is_file else None
        remove_abandoned(film.folder)

        def jobs(shots: Iterable[Shot]) -> Iterator[Job]:
            for shot in track(islice(shots, limit), film.folder.name, video.length or None):
                paths = self.settings.products.paths(film.folder, f"{shot.number:06}", False)
                if all(film.stamp.is_done(path, film.source) for path in paths.values()):
                    self.tally.done_before += 1
                    continue
                tiled, notes = (
                    self.settings.tiling.side(shot.bgr.shape),
                    {"frame": shot.number, "seconds": shot.seconds},
                )
                yield Job(Frame(shot.rgb), paths, film.stamp, bool(tiled), dict(notes))

        try:
            with closing((newest or video).__iter__()) as shots:
                self._do_all(jobs(shots), 0 if newest else self.predictor.workers)
        except KeyboardInterrupt:
            if not newest:
                raise
        frames, dropped = len(self.tally.sides) - before, newest.dropped if newest else 0
        self.tally.videos.append({"out": str(film.folder), "frames": frames, "dropped": dropped})
        self.tally.failed += filter(None, [video.problem])

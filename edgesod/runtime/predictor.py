"""Images in, probability maps out, on any backend."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain, groupby, islice

import numpy as np

from edgesod.bundle import PLAIN_GRAPH, open_bundle
from edgesod.data.images import Floats, Pixels
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.data.sources import Frame, Patch, Source
from edgesod.data.tiles import Tiling, as_seen
from edgesod.errors import InputError
from edgesod.files import PathLike
from edgesod.progress import log
from edgesod.runtime.engines import choose_backend, open_engine
from edgesod.runtime.executable import this_cpu
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.onnx_backend import Backend, OnnxBackend, count_threads
from edgesod.runtime.overlap import chunks, overlapped
from edgesod.runtime.prepared import find_code, find_graph
from edgesod.runtime.tiling import Strip, blend_tiles


def _checked(rgb: object) -> Pixels:
    if not isinstance(rgb, np.ndarray) or rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
        found = f"{rgb.dtype} of shape {rgb.shape}" if isinstance(rgb, np.ndarray) else type(rgb).__name__
        raise InputError(f"Expected an RGB image as an H×W×3 uint8 array, not {found}.")
    return rgb


def input_batch(images: Sequence[Pixels], preprocessing: Preprocessing, size: int) -> Floats:
    """A full batch of `size`; too few images are repeated."""
    batch = np.empty((size, 3, *preprocessing.size), np.float32)
    for rgb, slot in zip(images, batch, strict=False):
        preprocessing(rgb, slot)
    for index in range(len(images), size):
        batch[index] = batch[index - len(images)]
    return batch


class Predictor:
    """Several threads may use one at once. `workers` is how many batches of images or tiles are run at a time.

    Where there are enough batches to keep them busy, each worker runs on the backend that `narrow` opens.
    """

    def __init__(
        self,
        backend: Backend,
        preprocessing: Preprocessing,
        runs_on: str = "cpu",
        workers: int = 1,
        narrow: Callable[[], Backend] | None = None,
    ) -> None:
        self.backend, self.preprocessing, self.runs_on, self.workers = backend, preprocessing, runs_on, workers
        self.batch, self._narrow = backend.input_shape[0], narrow and cache(narrow)

    def _for(self, batches: int) -> "Predictor":
        """The quickest way through that many batches."""
        if self._narrow and 2 * batches > self.workers:
            return Predictor(self._narrow(), self.preprocessing, self.runs_on, self.workers)
        workers = 1 if self._narrow else min(batches, self.workers)
        return Predictor(self.backend, self.preprocessing, self.runs_on, workers)

    def one_pass(self, images: Sequence[Pixels]) -> list[Floats]:
        """The maps of up to a batch of images, each resized to the network's input and back."""
        maps = self.backend(input_batch(images, self.preprocessing, self.batch))
        return [resize(probability[0], *rgb.shape[:2]) for rgb, probability in zip(images, maps, strict=False)]

    def strips(self, source: Source, tiling: Tiling, workers: int | None = None) -> Generator[Strip, None, None]:
        return blend_tiles(source, tiling, self.one_pass, self.batch, workers or self.workers)

    def predict(self, rgb: Pixels, tile: int | None = None, overlap: float = Tiling.overlap) -> Floats:
        """H×W×3 uint8 RGB in, H×W float32 probabilities out.

        A large image is cut into tiles of 512 pixels. `tile` sets their side for any image, and 0 asks for one pass.
        """
        return self.predict_batch([rgb], tile, overlap)[0]

    def predict_batch(
        self, images: Iterable[Pixels], tile: int | None = None, overlap: float = Tiling.overlap
    ) -> list[Floats]:
        """A map for each image, at its own size. Any number of images runs in batches of the exported size."""
        tiling, maps = Tiling(tile, overlap), list[Floats]()
        for side, run in groupby(map(_checked, images), lambda rgb: tiling.side(rgb.shape)):
            if side:
                maps += (self._tiled((rgb, None), tiling) for rgb in run)
            else:  # a generator may refill one array while its last image still waits
                maps += self._in_one_pass(rgb if isinstance(images, Sequence) else rgb.copy() for rgb in run)
        return maps

    def _in_one_pass(self, images: Iterable[Pixels]) -> Iterator[Floats]:
        first = list(islice(batches := chunks(images, self.batch), self.workers))
        runner = self._for(len(first))
        return chain.from_iterable(
            overlapped(runner.one_pass, chain(first, batches), runner.workers, runner.workers - 1)
        )

    def predict_patches(self, patches: Sequence[Patch], tiling: Tiling) -> list[Floats]:
        """The maps of up to a batch of images that may have nodata."""
        small = [patch for patch in patches if not tiling.side(patch[0].shape)]
        maps = self.one_pass([as_seen(*patch) for patch in small]) if small else []
        passed = (Strip.of(0, *pair).probability for pair in zip(maps, small, strict=True))
        return [self._tiled(patch, tiling) if tiling.side(patch[0].shape) else next(passed) for patch in patches]

    def _tiled(self, patch: Patch, tiling: Tiling) -> Floats:
        probability = np.empty(sides := patch[0].shape[:2], np.float32)
        tiles = math.prod(len(tiling.starts(length, tiling.side(sides))) for length in sides)
        for strip in self._for(math.ceil(tiles / self.batch)).strips(Frame(*patch), tiling):
            probability[strip.top : strip.top + len(strip.probability)] = strip.probability
        return probability


def load(
    bundle: PathLike, threads: int | None = None, backend: str | None = None, *, throughput: bool = False
) -> Predictor:
    """Open a bundle on `backend`: "cpu", by default with a thread per core, or "tensorrt".

    The default is TensorRT on a Jetson or where the bundle has an engine and TensorRT is installed, and else the CPU.
    The CPU's threads share a lone image, and each take their own of many images or tiles. With `throughput` they never
    share one, which suits a caller that runs a thread per core itself.
    """
    opened, workers = open_bundle(bundle), count_threads(threads)
    if not opened.manifest["trained"]:
        log.warning(f"{opened.path} has untrained weights. It is for timing, and its maps mean nothing.")
    if choose_backend(opened, backend) == "tensorrt":
        return Predictor(open_engine(opened), opened.preprocessing, "tensorrt", workers)
    threads = 1 if throughput else workers
    if code := find_code(opened):
        native = NativeBackend(code, threads)
        return Predictor(native, opened.preprocessing, "cpu", workers, native.alone if threads > 1 else None)
    graph = find_graph(opened)
    if isinstance(graph, bytes) and PLAIN_GRAPH in opened.manifest["files"] and this_cpu():
        log.info(f"Running on ONNX Runtime. `edgesod build {opened.path} --backend cpu` makes quicker machine code.")
    wide = OnnxBackend(graph, threads)

    def narrow() -> Backend:
        try:
            return OnnxBackend(find_graph(opened), 1)
        except (InputError, OSError):  # the bundle has since been moved or replaced, and what is open still serves
            return wide

    return Predictor(wide, opened.preprocessing, "cpu", workers, narrow if threads > 1 else None)

"""Images in, probability maps out, on any backend."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

import numpy as np

from edgesod.bundle import CPU_GRAPH, open_bundle
from edgesod.data.images import Floats, Pixels
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.errors import InputError
from edgesod.files import PathLike
from edgesod.progress import log
from edgesod.runtime.engines import choose_backend, open_engine
from edgesod.runtime.onnx_backend import Backend, OnnxBackend

T = TypeVar("T")


def chunks(items: Iterable[T], size: int) -> Iterator[list[T]]:
    supply = iter(items)
    return iter(lambda: list(islice(supply, size)), [])


def input_batch(images: Sequence[Pixels], preprocessing: Preprocessing, size: int) -> Floats:
    """A full batch of `size`; too few images are repeated."""
    batch = np.empty((size, 3, *preprocessing.size), np.float32)
    for rgb, slot in zip(images, batch, strict=False):
        if not isinstance(rgb, np.ndarray) or rgb.dtype != np.uint8 or rgb.shape[2:] != (3,) or not rgb.size:
            found = f"{rgb.dtype} of shape {rgb.shape}" if isinstance(rgb, np.ndarray) else type(rgb).__name__
            raise InputError(f"Expected an RGB image as an H×W×3 uint8 array, not {found}.")
        preprocessing(rgb, slot)
    for index in range(len(images), size):
        batch[index] = batch[index - len(images)]
    return batch


class Predictor:
    def __init__(self, backend: Backend, preprocessing: Preprocessing, runs_on: str = "cpu") -> None:
        self.backend, self.preprocessing, self.runs_on = backend, preprocessing, runs_on
        self.batch = backend.input_shape[0]

    def predict(self, rgb: Pixels) -> Floats:
        """H×W×3 uint8 RGB in, H×W float32 probabilities out."""
        return self.predict_batch([rgb])[0]

    def predict_batch(self, images: Iterable[Pixels]) -> list[Floats]:
        """A map for each image, at its own size. Any number of images runs in batches of the exported size."""
        return [
            resize(probability[0], *rgb.shape[:2])
            for chunk in chunks(images, self.batch)
            for rgb, probability in zip(
                chunk, self.backend(input_batch(chunk, self.preprocessing, self.batch)), strict=False
            )
        ]


def load(bundle: PathLike, threads: int | None = None, backend: str | None = None) -> Predictor:
    """Open a bundle on `backend`: "cpu", by default with a thread per core, or "tensorrt".

    The default is TensorRT on a Jetson or where the bundle has an engine and TensorRT is installed, and else the CPU.
    """
    opened = open_bundle(bundle)
    if not opened.manifest["trained"]:
        log.warning(f"{opened.path} has untrained weights. It is for timing, and its maps mean nothing.")
    if choose_backend(opened, backend) == "tensorrt":
        return Predictor(open_engine(opened), opened.preprocessing, "tensorrt")
    return Predictor(OnnxBackend(opened.read(CPU_GRAPH), threads), opened.preprocessing)

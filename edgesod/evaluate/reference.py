"""A bundle's reference inputs, by which a device checks an engine: generated scenes, and the float network's maps."""

import io
from dataclasses import dataclass

import numpy as np

from edgesod.bundle import REFERENCE, Bundle
from edgesod.data.generated import scenes
from edgesod.data.images import Floats, Pixels
from edgesod.data.preprocess import resize
from edgesod.evaluate.agreement import distances
from edgesod.runtime.predictor import Predictor

SCENES = 8
#: An engine may be this many times as far from the float network as the host's simulation of its graph is, plus the
#: slack. Two INT8 runtimes round differently, so their maps are about as far from each other as from the float ones.
FACTOR, SLACK = 2.0, 0.002


def _maps(predictor: Predictor, images: Pixels) -> Floats:
    return np.stack(predictor.predict_batch(list(images)))[:, None]


@dataclass(frozen=True)
class Reference:
    images: Pixels
    maps: Floats
    #: The largest mean distance from `maps` that is right.
    tolerance: float

    @classmethod
    def make(cls, network: Predictor, simulated: Predictor) -> "Reference":
        images = np.stack([resize(scene.read()[0], *network.preprocessing.size) for scene in scenes(SCENES)])
        maps = _maps(network, images).astype(np.float16).astype(np.float32)
        return cls(images, maps, FACTOR * cls(images, maps, 0).distance(simulated) + SLACK)

    def distance(self, predictor: Predictor) -> float:
        """1, the most, if any value is not finite."""
        actual = _maps(predictor, self.images)
        return float(distances(self.maps, actual).mean()) if np.isfinite(actual).all() else 1.0

    def to_bytes(self) -> bytes:
        np.savez_compressed(
            file := io.BytesIO(), images=self.images, maps=self.maps.astype(np.float16), tolerance=self.tolerance
        )
        return file.getvalue()

    @classmethod
    def read(cls, bundle: Bundle) -> "Reference":
        stored = np.load(io.BytesIO(bundle.read(REFERENCE)), allow_pickle=False)
        return cls(stored["images"], stored["maps"].astype(np.float32), float(stored["tolerance"]))

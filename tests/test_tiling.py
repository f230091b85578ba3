import tracemalloc

import numpy as np
import pytest
from helpers import Redness
from hypothesis import given, settings
from hypothesis import strategies as st

from edgesod import InputError
from edgesod.data.sources import Frame
from edgesod.data.tiles import Tiling
from edgesod.runtime.predictor import Predictor


def speckle(height, width):
    return np.random.default_rng(0).integers(256, size=(height, width, 3), dtype=np.uint8)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 130), st.integers(1, 130), st.sampled_from([0, 0.25, 0.7]), st.integers(1, 3), st.integers(1, 3))
def test_tiles_of_a_per_pixel_model_give_the_whole_image(height, width, overlap, batch, workers):
    rgb, predictor = speckle(height, width), Predictor(Redness(batch), Redness.preprocessing, workers=workers)
    assert np.abs(predictor.predict(rgb, 32, overlap) - rgb[..., 0] / 255).max() < 1e-6


def test_tiles_that_disagree_fade_into_each_other():
    class Flat(Redness):
        def __call__(self, batch):
            return np.full_like(super().__call__(batch), self.runs % 2)

    blended = Predictor(Flat(), Redness.preprocessing).predict(speckle(256, 448), 256)
    assert (blended[0, 0], blended[0, -1]) == (1, 0)
    assert np.abs(np.diff(blended)).max() < 0.04


@pytest.mark.parametrize(("shape", "runs"), [((1241, 2146), 1), ((1080, 1920), 1), ((2048, 2048), 25), ((9, 2432), 6)])
def test_only_large_images_are_tiled_by_default(shape, runs):
    (predictor := Predictor(Redness(), Redness.preprocessing)).predict(rgb := np.zeros((*shape, 3), np.uint8))
    assert predictor.backend.runs == runs
    predictor.predict(rgb, tile=0)
    assert predictor.backend.runs == runs + 1


def test_tiles_without_data_are_not_run_and_nodata_is_not_seen():
    rgb, valid = np.full((32, 96, 3), 102, np.uint8), np.zeros((32, 96), bool)
    valid[:, :40], rgb[:, 40:] = True, 255
    predictor = Predictor(Redness(), Redness.preprocessing)
    (probability,) = predictor.predict_patches([(rgb, valid)], Tiling(48, 0))
    assert predictor.backend.runs == 1
    assert probability == pytest.approx(0.4 * valid, abs=1e-6)


def test_memory_does_not_grow_with_the_height():
    def peak(height):
        scene = Frame(np.broadcast_to(speckle(1, 2000), (height, 2000, 3)))
        tracemalloc.start()
        rows = sum(len(strip.rgb) for strip in Predictor(Redness(), Redness.preprocessing).strips(scene, Tiling(200)))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert rows == height
        return most

    assert peak(8000) < 1.2 * peak(800)


@pytest.mark.parametrize(("tile", "overlap"), [(3, 0.25), (-1, 0.25), (64, 0.9), (64, float("nan"))])
def test_impossible_tilings_are_refused(tile, overlap):
    with pytest.raises(InputError, match="must be between"):
        Tiling(tile, overlap)

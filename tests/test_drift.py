from types import SimpleNamespace

import numpy as np
import pytest

from edgesod.evaluate.drift import measure_drift, paired_interval, verdict
from edgesod.report.findings import advice


def scene(number):
    mask = np.zeros((60, 60), bool)
    mask[10 : 10 + 20 * (number > 0), 10:30] = True
    return SimpleNamespace(read=lambda: (np.dstack([mask, mask * 0 + number]), mask))


def drift(change, count=100):
    def predictor(change):
        maps = lambda images: [change(image[..., 0].astype(np.float32), image[0, 0, 1]) for image in images]  # noqa: E731
        return SimpleNamespace(batch=1, predict_batch=maps)

    samples = [scene(number) for number in range(count)]
    return measure_drift(predictor(lambda p, n: p), {"": predictor(change)}, samples)[""]


def with_patch(probability, value):
    probability[45:50, 45:50] = value
    return probability


def test_equal_maps_are_within_budget_only_with_enough_labels():
    assert verdict(drift(lambda p, n: p), 0.003) == "within"
    assert verdict(drift(lambda p, n: p, count=10), 0.003) == "unconfirmed"


def test_one_nan_image_in_a_hundred_fails():
    result = drift(lambda p, n: with_patch(p, np.nan) if n == 70 else p)
    assert (result["agreement"]["not_finite"], verdict(result, 1)) == (1, "over")


def test_an_object_invented_in_an_empty_scene_is_seen_where_s_is_blind():
    result = drift(lambda p, n: with_patch(p, 1) if n == 0 else p, count=32)
    assert result["accuracy"]["drop"] < 0.001
    assert (result["agreement"]["gained"], verdict(result, 0.003)) == (1, "over")


@pytest.mark.parametrize(("images", "holds"), [(1, True), (2, False)])
def test_one_doubtful_image_among_few_is_allowed(images, holds):
    assert drift(lambda p, n: with_patch(p, 1) if 0 < n <= images else p, count=20)["agreement"]["holds"] == holds


def test_agreement_does_not_stretch_the_maps():
    assert drift(lambda p, n: with_patch(p, 0.009))["agreement"]["holds"]
    assert drift(lambda p, n: p * 0.2)["agreement"]["lost"] == 99


def test_faint_noise_in_the_saved_map_counts_against_the_budget():
    result = drift(lambda p, n: np.maximum(p, np.float32(0.1) * (np.indices(p.shape)[0] % 2 == 0)), count=40)
    assert result["agreement"]["holds"]
    assert verdict(result, 0.003) == "over"


@pytest.mark.parametrize(
    ("interval", "expected"), [([-0.001, 0.002], "within"), ([0.001, 0.004], "unconfirmed"), ([0.0031, 0.01], "over")]
)
def test_the_whole_interval_decides(interval, expected):
    figures = {"agreement": {"holds": True}, "accuracy": {"float": {"images": 600}, "interval": interval}}
    assert verdict(figures, 0.003) == expected


def test_the_interval_has_the_width_that_theory_gives():
    drops = np.random.default_rng(1).normal(0.002, 0.02, 600)
    half = 1.96 * drops.std() / np.sqrt(600)
    assert paired_interval(drops) == pytest.approx([drops.mean() - half, drops.mean() + half], abs=0.1 * half)


def test_int8_that_gains_no_time_is_called_out():
    def manifest(int8):
        return {"targets": {"cpu": {"latency": {"fp32": {"p50_ms": 10}, "int8": {"p50_ms": int8}}}}}

    assert "--precision fp16" in advice(manifest(12))
    assert advice(manifest(7)) is None

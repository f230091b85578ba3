import cv2
import numpy as np
import pytest
from helpers import cli, cli_json, refusal
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from metric_cases import cases

from edgesod.evaluate.metrics import score_image, summarise

# S-measure, MAE and weighted F from PySODMetrics 1.6.2.
ORACLE = {
    "ordinary": (0.6651504, 0.1334767, 0.4259885),
    "clean background": (0.9079795, 0.0486679, 0.7090882),
    "empty mask": (0.8506004, 0.1493996, 0.0),
    "full mask": (0.1493996, 0.8506004, 0.3590682),
    "single pixel": (0.4416324, 0.1490472, 0.0027644),
    "blank map": (0.45681, 0.0863799, 0.0),
    "both empty": (1.0, 0.0, 0.0),
}
CORRNET = {
    "s_measure": 0.9289, "mae": 0.0083, "max_f": 0.8778, "mean_f": 0.8620, "adaptive_f": 0.8311,
    "weighted_f": 0.8621, "max_e": 0.9696, "mean_e": 0.9646, "adaptive_e": 0.9593, "images": 600, "empty_masks": 18,
}  # fmt: skip


def test_the_published_row_is_reproduced(public_data):
    maps, masks = public_data / "published-maps/CorrNet-EORSSD", public_data / "EORSSD/test-labels"
    scores = cli_json("eval", "--maps", maps, "--masks", masks)
    assert {key: round(value, 4) for key, value in scores.items()} == CORRNET


@pytest.mark.parametrize("case", ORACLE)
def test_corner_cases_match_pysodmetrics(case):
    score = score_image(*cases()[case])
    assert (score.s_measure, score.mae, score.weighted_f) == pytest.approx(ORACLE[case], abs=1e-6)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data(), st.integers(1, 9), st.integers(2, 9))
def test_counting_levels_equals_thresholding_pixels(data, height, width):
    saliency, mask = (data.draw(arrays(dtype, (height, width))) for dtype in (np.uint8, np.bool_))
    score = score_image(saliency, mask)
    stretched = (saliency - saliency.min()) / np.ptp(saliency) if np.ptp(saliency) else saliency / 255
    assert score.mae == pytest.approx(np.abs(stretched - mask).mean())
    assert 0 <= score.s_measure <= 1
    assert 0 <= score.weighted_f <= 1
    for k in (0, 1, 77, 255):
        found = stretched >= k / 255
        assert score.precision[k] == pytest.approx((found & mask).sum() / max(found.sum(), 1))
        assert score.recall[k] == pytest.approx((found & mask).sum() / max(mask.sum(), 1))


def test_a_map_is_scored_at_its_masks_size():
    saliency, mask = cases()["ordinary"]
    doubled = saliency.repeat(2, 0).repeat(2, 1)
    assert summarise([score_image(doubled, mask)]) == summarise([score_image(saliency, mask)])


def test_eval_gives_curves_and_names_a_missing_map(dataset):
    masks = dataset / "test-labels"
    scores = cli_json("eval", "--maps", masks, "--masks", masks, "--curves")
    assert {name: len(curve) for name, curve in scores["curves"].items()} == dict.fromkeys(
        ("precision", "recall", "f", "e"), 256
    )
    assert max(scores["curves"]["f"]) == scores["max_f"]
    assert "4 with an empty mask" in cli("eval", "--maps", masks, "--masks", masks).stdout
    assert "no map for 0200.png" in refusal("eval", "--maps", dataset / "train-labels", "--masks", masks)


def test_tables_by_size_count_and_attribute(tmp_path):
    """Only `b` is predicted wrongly, so its rows alone have an error."""
    for stem, squares, side in (("a", 0, 0), ("b", 1, 10), ("c", 2, 15), ("d", 6, 15), ("e", 1, 70)):
        mask = np.zeros((100, 100), np.uint8)
        for index in range(squares):
            mask[:side, 16 * index : 16 * index + side] = 255
        folders = {"testset/gt": mask, "maps": mask[::-1] if stem == "b" else mask}
        for folder, pixels in (folders | ({"Challenge/SSO/gt": mask} if stem in "bc" else {})).items():
            (tmp_path / folder).mkdir(parents=True, exist_ok=True)
            cv2.imwrite(str(tmp_path / folder / f"{stem}.png"), pixels)
    call = ["eval", "--maps", tmp_path / "maps", "--masks", tmp_path / "testset/gt", "--groups"]
    tables = cli_json(*call)["groups"]
    assert {kind: {row: (one["images"], one["mae"]) for row, one in rows.items()} for kind, rows in tables.items()} == {
        "size": {"empty": (1, 0), "up to 1%": (1, 0.02), "1-10%": (1, 0), "10-20%": (1, 0), "over 40%": (1, 0)},
        "count": {"0": (1, 0), "1": (2, 0.01), "2": (1, 0), "5 or more": (1, 0)},
        "attribute": {"SSO": (2, 0.01)},
    }
    assert "5 or more" in cli(*call).stdout
    (tmp_path / "Challenge/SSO/gt/b.png").rename(tmp_path / "Challenge/SSO/gt/z.png")
    assert "SSO has images that are not among those scored: z" in refusal(*call)

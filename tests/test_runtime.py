import json
import shutil
import subprocess
import sys
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from helpers import cli, cli_json, contents, refusal, write_scenes

import edgesod
from edgesod.data.generated import Scene
from edgesod.data.images import read_rgb
from edgesod.data.preprocess import Preprocessing
from edgesod.runtime.predictor import Predictor

HOST_ONLY = ["torch", "timm", "onnx", "onnx_ir", "onnxscript", "safetensors"]


def run_without(modules, *arguments):
    script = f"import sys; sys.modules.update(dict.fromkeys({modules})); from edgesod.cli import main; main()"
    return subprocess.run([sys.executable, "-c", script, *map(str, arguments)], capture_output=True, text=True)


def test_help_imports_nothing_heavy():
    result = run_without([*HOST_ONLY, "numpy", "cv2", "onnxruntime", "tqdm"], "--help")
    assert result.returncode == 0
    assert "export" in result.stdout


def test_a_moved_bundle_predicts_scores_and_times_without_pytorch(tiny_bundle, dataset, tmp_path):
    moved = shutil.copytree(tiny_bundle, tmp_path / "on board")
    commands = [
        ["bench", moved, "--seconds", 0.05],
        ["predict", moved, dataset / "test-images", "--out", tmp_path],
        ["eval", moved, "--data", dataset],
    ]
    timed, predicted, scored = (json.loads(run_without(HOST_ONLY, *command, "--json").stdout) for command in commands)
    assert 0 < timed["latency"]["network"]["p50_ms"] <= timed["latency"]["network"]["p99_ms"]
    (saved,) = moved.glob("devices/*/bench.json")
    assert json.loads(saved.read_text())["latency"] == timed["latency"]
    assert predicted["written"] == scored["images"] == 32


def test_the_saved_map_is_the_probability_at_the_images_own_size(tiny_bundle, dataset, tmp_path):
    image = dataset / "test-images/0201.jpg"
    edgesod.predict_files(tiny_bundle, image, tmp_path)
    probability = edgesod.load(tiny_bundle).predict(read_rgb(image))
    assert (probability.shape, probability.dtype) == ((112, 128), np.float32)
    assert np.abs(cv2.imread(str(tmp_path / "0201.png"), cv2.IMREAD_UNCHANGED) - probability * 255).max() <= 0.501


@pytest.mark.parametrize("threads", [1, 2, 6])
@pytest.mark.parametrize("throughput", [False, True])
def test_many_images_give_the_maps_of_each_alone_and_in_order(tiny_bundle, threads, throughput):
    images = [Scene(seed).read()[0][: 300 - seed] for seed in range(7)]
    images.insert(2, np.tile(images[0], (1, 7, 1)))  # this one is tiled
    alone = map(edgesod.load(tiny_bundle, 1).predict, images)
    maps = edgesod.load(tiny_bundle, threads, throughput=throughput).predict_batch(iter(images))
    for actual, expected in zip(maps, alone, strict=True):
        np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("count", "tile", "shared"), [(2, None, True), (3, None, False), (1, 64, True), (1, 16, False)]
)
def test_threads_share_a_few_images_and_take_their_own_of_many(count, tile, shared):
    calls, opened = [], []

    def backend(label):
        opened.append(label)
        return Mock(input_shape=(1, 3, 8, 8), side_effect=lambda batch: calls.append(label) or batch[:, :1] * 0)

    predictor = Predictor(backend("shared"), Preprocessing(8, 8), workers=4, narrow=lambda: backend("own"))
    for _ in range(2):
        predictor.predict_batch([np.zeros((64, 64, 3), np.uint8)] * count, tile)
    assert set(calls) == {"shared" if shared else "own"}
    assert opened == ["shared"] + ["own"] * (not shared)


def test_a_generator_may_refill_one_array(tiny_bundle):
    images, predictor = [Scene(seed).read()[0] for seed in range(5)], edgesod.load(tiny_bundle, 2)

    def camera(frame):
        for rgb in images:
            frame[:] = rgb
            yield frame

    assert np.array_equal(predictor.predict_batch(camera(images[0].copy())), predictor.predict_batch(images))


def test_a_bad_image_among_many_is_refused(tiny_bundle):
    with pytest.raises(edgesod.InputError, match="uint8 array, not str"):
        edgesod.load(tiny_bundle, 2).predict_batch([Scene(0).read()[0]] * 5 + ["photo.jpg"])


def test_results_belong_to_the_caller_and_views_are_accepted(tiny_bundle):
    predictor, rgb = edgesod.load(tiny_bundle), Scene(0).read()[0][::6, ::6]
    first = predictor.predict(rgb)
    kept = first.copy()
    predictor.predict(rgb[::-1, :, ::-1])
    assert np.array_equal(first, kept)
    assert np.array_equal(predictor.predict(rgb.copy()), kept)


@pytest.mark.parametrize(
    "rgb", [np.zeros((8, 8, 3)), np.zeros((8, 8), np.uint8), np.zeros((0, 8, 3), np.uint8), "a.jpg"]
)
def test_predict_names_the_array_it_wants(tiny_bundle, rgb):
    with pytest.raises(edgesod.InputError, match="H×W×3 uint8"):
        edgesod.load(tiny_bundle).predict(rgb)


def test_one_bad_file_is_named_and_the_rest_is_done(tiny_bundle, tmp_path):
    write_scenes(tmp_path, None, range(3))
    (tmp_path / "0001.jpg").write_bytes(b"broken")
    result = cli("predict", tiny_bundle.path, tmp_path, "--out", tmp_path / "maps")
    assert result.exit_code == 3
    assert "0001.jpg" in result.stderr
    assert sorted(map(str, contents(tmp_path / "maps"))) == ["0000.png", "0002.png"]
    assert "0001.jpg" in refusal("predict", tiny_bundle.path, tmp_path / "0001.jpg", "--out", tmp_path / "maps")


def test_a_map_replaces_only_an_earlier_map(tiny_bundle, tmp_path):
    write_scenes(images := tmp_path / "images", masks := tmp_path / "masks", range(2))
    for tile in (0, 64):
        maps = tmp_path / "maps"
        assert cli_json("predict", tiny_bundle.path, images, "--out", maps, "--tile", tile)["written"] == 2
    before = contents(tmp_path)
    assert "would replace" in refusal("predict", tiny_bundle.path, images, "--out", masks)
    assert "would replace" in refusal("predict", tiny_bundle.path, maps / "0000.png", "--out", maps)
    assert "same stem" in refusal("predict", tiny_bundle.path, images, masks, "--out", maps)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("cpu.onnx", lambda content: content[:-1], "checksum"),
        ("manifest.json", lambda content: content[:50], "damaged"),
        ("manifest.json", lambda content: content.replace(b'"format_version": 1', b'"format_version": 9'), "Upgrade"),
    ],
)
def test_a_damaged_bundle_is_refused(tiny_bundle, tmp_path, name, spoil, message):
    path = shutil.copytree(tiny_bundle, tmp_path / "copy") / name
    path.write_bytes(spoil(path.read_bytes()))
    assert message in refusal("bench", path.parent)

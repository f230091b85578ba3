import csv
import subprocess
import sys
from pathlib import Path

import filelock
import numpy as np
import pytest
import torch
from helpers import TESTS, cli, cli_json, contents, refusal, write_scenes
from tensorboardX.proto.event_pb2 import Event

import edgesod
from edgesod.data.generated import Scene
from edgesod.data.preprocess import Preprocessing
from edgesod.models.checkpoint import Checkpoint
from edgesod.models.registry import NETWORKS
from edgesod.training.augment import augment
from edgesod.training.folder import RunFolder
from edgesod.training.losses import LOSSES
from edgesod.training.recipes import make_recipe, read_values, usual_values
from edgesod.training.state import read_state

TORCHRUN = [
    sys.executable,
    "-m",
    "torch.distributed.run",
    "--standalone",
    "--local-addr=127.0.0.1",
    "--nproc-per-node=2",
]


def final_weights(run):
    return {key: array for key, array in read_state(run / "state.safetensors")[1].items() if key.startswith("net/")}


def scores(run):
    with (run / "log.csv").open() as file:
        return [float(row["s_measure"]) for row in csv.DictReader(file)]


def test_training_learns_and_keeps_the_best_validation_epoch(tiny_weights):
    history = scores(tiny_weights.parent)
    assert max(history) > 0.7
    assert Checkpoint.read(tiny_weights).notes["validation"]["epoch"] == 1 + history.index(max(history))


def test_a_recipe_can_keep_the_last_epoch(tiny_registered, dataset, tmp_path, monkeypatch):
    falling = iter([0.9, 0.8])
    monkeypatch.setattr("edgesod.training.loop._validate", lambda *_: {"s_measure": next(falling)})
    row = edgesod.train("tiny", data=dataset, out=tmp_path, epochs=2, overrides={"keep": "last"})
    assert row["epoch"] == Checkpoint.read(tmp_path / "best.safetensors").notes["validation"]["epoch"] == 2


def test_a_killed_run_resumes_to_the_same_weights(tiny_weights, dataset, tmp_path):
    command = [sys.executable, TESTS / "tiny.py", "train", "--model", "tiny", "--data", dataset, "--out", tmp_path]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2/"))
        process.kill()
    assert len(scores(tmp_path)) < 20
    cli_json("train", "--data", dataset, "--out", tmp_path, "--resume")
    assert scores(tmp_path) == scores(tiny_weights.parent)
    assert Checkpoint.read(tmp_path / "best.safetensors").digest == Checkpoint.read(tiny_weights).digest


def test_a_run_is_never_overwritten_or_resumed_as_another(tiny_weights, dataset):
    before = contents(run := tiny_weights.parent)
    assert "--resume" in refusal("train", "--model", "tiny", "--data", dataset, "--out", run)
    assert "began with epochs 20" in refusal("train", "--data", dataset, "--out", run, "--resume", "--epochs", 3)
    assert contents(run) == before


def test_a_folder_takes_one_process_at_a_time(tiny_registered, dataset, tmp_path):
    with filelock.FileLock(tmp_path / ".lock"):
        assert "Another process" in refusal(
            "train", "--model", "tiny", "--data", dataset, "--out", tmp_path, "--resume"
        )


@pytest.mark.parametrize(("what", "spoil"), [("loss", lambda x: x * torch.nan), ("gradient", lambda x: (0 * x).sqrt())])
def test_nan_stops_the_run_and_keeps_the_last_good_epoch(tiny_registered, dataset, tmp_path, monkeypatch, what, spoil):
    def loss(*arguments, usual=LOSSES["bce_iou"]):
        return spoil(usual(*arguments)) if (tmp_path / "log.csv").exists() else usual(*arguments)

    monkeypatch.setitem(LOSSES, "bce_iou", loss)
    assert f"{what} became nan in epoch 2" in refusal("train", "--model", "tiny", "--data", dataset, "--out", tmp_path)
    assert Checkpoint.read(tmp_path / "best.safetensors").notes["validation"]["epoch"] == 1
    assert all(np.isfinite(array).all() for array in final_weights(tmp_path).values())


def test_a_kill_during_a_save_leaves_the_previous_checkpoint_whole(tiny_registered, dataset, tmp_path):
    script = f"""
import os, pathlib, tiny, edgesod
tiny.register()
def half_written(descriptor):
    log = pathlib.Path({str(tmp_path / "log.csv")!r})
    if log.exists() and len(log.read_text().splitlines()) == 3:
        os.ftruncate(descriptor, 100)
        os._exit(9)
os.fsync = half_written
edgesod.train("tiny", data={str(dataset)!r}, out={str(tmp_path)!r})
"""
    assert subprocess.run([sys.executable, "-c", script], cwd=TESTS).returncode == 9
    assert len(read_state(tmp_path / "state.safetensors")[0]["history"]) == 1
    assert Checkpoint.read(tmp_path / "best.safetensors").notes["validation"]["epoch"] <= 2


def test_two_processes_learn_what_one_does_in_two_chunks(tiny_registered, dataset, tmp_path):
    call = ["train", "--model", "tiny", "--data", dataset, "--epochs", "2", "--batch", "8", "--set", "optimizer=sgd"]
    command = [*TORCHRUN, TESTS / "tiny.py", *call, "--out", tmp_path / "two"]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout.count("kept epoch") == 1
    cli_json(*call, "--set", "chunk=4", "--out", tmp_path / "one")
    cli_json(*call, "--out", tmp_path / "whole")
    one, two, whole = (final_weights(tmp_path / run) for run in ("one", "two", "whole"))
    learnt = [key for key in one if key.endswith(("weight", "bias"))]
    assert max(np.abs(one[key] - two[key]).max() for key in learnt) < 1e-5
    assert max(np.abs(one[key] - whole[key]).max() for key in learnt) > 1e-4


@pytest.mark.slow
def test_two_processes_resume_exactly(dataset, tmp_path):
    command = [*TORCHRUN, TESTS / "tiny.py", "train", "--model", "tiny", "--data", dataset, "--epochs", "8", "--out"]
    subprocess.run([*command, tmp_path / "whole"], check=True)
    with subprocess.Popen([*command, tmp_path / "cut"], stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("epoch 2/"))
        process.terminate()
    assert len(scores(tmp_path / "cut")) < 8
    subprocess.run([*command, tmp_path / "cut", "--resume"], check=True)
    np.testing.assert_equal(final_weights(tmp_path / "cut"), final_weights(tmp_path / "whole"))


def test_the_seed_decides_the_weights_and_the_workers_do_not(tiny_registered, dataset, tmp_path):
    def digest(name, **arguments):
        best = edgesod.train("tiny", data=dataset, out=tmp_path / name, epochs=2, **arguments)
        return Checkpoint.read(tmp_path / best["checkpoint"]).digest

    assert digest("a", seed=5) == digest("b", seed=5, workers=2) != digest("c", seed=6)


def test_a_recipe_file_then_overrides_apply_and_the_run_writes_its_own(tiny_registered, dataset, tmp_path):
    (path := tmp_path / "mine.toml").write_text("epochs = 1\nrate = 1e-3\nlighting = 0.2\n", "utf-8-sig")
    call = ["train", "--model", "tiny", "--data", dataset]
    cli_json(*call, "--recipe", path, "--set", "rate=5e-4", "--set", "zoom=0.5,2", "--out", tmp_path / "a")
    used = read_values(tmp_path / "a/recipe.toml")
    assert [used[key] for key in ("epochs", "lighting", "rate", "zoom", "batch")] == [1, 0.2, 5e-4, [0.5, 2], 4]
    cli_json(*call, "--recipe", tmp_path / "a/recipe.toml", "--out", tmp_path / "b")
    np.testing.assert_equal(final_weights(tmp_path / "a"), final_weights(tmp_path / "b"))


@pytest.mark.parametrize(
    ("change", "message"),
    [("lr=1", "Known: epochs"), ("rate=nan", "`rate`"), ("optimizer=lion", "lion"), ("zoom=2,1", "lower bound first")],
)
def test_a_wrong_recipe_is_refused_by_its_key(tiny_registered, dataset, tmp_path, change, message):
    assert message in refusal("train", "--model", "tiny", "--data", dataset, "--out", tmp_path, "--set", change)


def test_tensorboard_gets_what_the_log_has(tiny_weights):
    (path,) = (tiny_weights.parent / "tensorboard").iterdir()
    content, logged = path.read_bytes(), []
    while content:  # each record is a length, a checksum, an event and another checksum
        end = 12 + int.from_bytes(content[:8], "little")
        logged += [
            one.simple_value for one in Event.FromString(content[12:end]).summary.value if one.tag == "s_measure"
        ]
        content = content[end + 4 :]
    assert logged == pytest.approx(scores(tiny_weights.parent))


@pytest.mark.parametrize("model", ["pcfnet", "udcnet", "dpuformer", "dafnet"])
def test_augmentation_moves_image_and_mask_together(model):
    mask = Scene(3).draw()[1] * np.uint8(255)
    recipe, plain = make_recipe(usual_values(model, "paper") | {"label_noise": 0}), Preprocessing(96, 128)
    pairs = [augment(np.dstack([mask] * 3), mask, plain, recipe, np.random.default_rng(seed)) for seed in range(8)]
    assert all(np.corrcoef(image[0].ravel(), soft.ravel())[0, 1] > 0.85 for image, soft in pairs)
    assert len({soft.tobytes() for _, soft in pairs}) > 2


def test_training_needs_masks(tiny_registered, dataset, tmp_path):
    assert "needs a mask" in refusal("train", "--model", "tiny", "--data", dataset / "train-images", "--out", tmp_path)


def test_the_shipped_weights_fine_tune(tmp_path):
    write_scenes(tmp_path / "images", tmp_path / "masks", range(4))
    best = edgesod.train("pcfnet", weights="shipped", data=tmp_path, out=tmp_path / "run", epochs=1, input_size=96)
    tuned = edgesod.create_model("pcfnet", weights=best["checkpoint"]).head.weight
    assert 0 < (tuned - edgesod.create_model("pcfnet").head.weight).abs().max() < 0.01
    assert Checkpoint.read(tmp_path / "run/best.safetensors").preprocessing.height == 96


def test_a_frozen_backbone_from_a_checkpoint_stays_as_it_is_under_the_shipped_recipe(tiny_registered, tmp_path):
    write_scenes(tmp_path / "images", tmp_path / "masks", range(4))
    donor, recipe = NETWORKS[0].shipped_weights, TESTS.parent / "recipes/2-decoder.toml"
    call = [
        "train",
        "--data",
        tmp_path,
        "--recipe",
        recipe,
        "--epochs",
        1,
        "--set",
        "passes=1",
        "--backbone-weights",
        donor,
    ]
    tuned = Checkpoint.read(Path(cli_json(*call, "--model", "dafnet", "--out", tmp_path / "a")["checkpoint"])).tensors
    backbone = {key: tensor for key, tensor in Checkpoint.read(donor).tensors.items() if key.startswith("backbone.")}
    assert all(np.array_equal(tuned[key], tensor) for key, tensor in backbone.items())
    assert "whose backbone is not" in refusal(*call[:-1], donor, "--model", "tiny", "--out", tmp_path / "b")


def test_muon_and_the_average_resume_exactly(tiny_registered, dataset, tmp_path, monkeypatch):
    def stop_after_one(self, *others, record=RunFolder.record):
        record(self, *others)
        raise KeyboardInterrupt

    call = ["train", "--model", "tiny", "--data", dataset, "--epochs", 2, "--set", "optimizer=muon"]
    call += ["--set", "average=0.9", "--set", "passes=2", "--out"]
    cli_json(*call, tmp_path / "whole")
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "record", stop_after_one)
        assert cli(*call, tmp_path / "cut").exit_code == 130
    cli_json(*call, tmp_path / "cut", "--resume")
    cut, whole = (read_state(tmp_path / run / "state.safetensors")[1] for run in ("cut", "whole"))
    np.testing.assert_equal(cut, whole)
    assert 0 < np.abs(whole["average/head.weight"] - whole["net/head.weight"]).max() < 0.1


def test_windows_grow_to_the_input_and_focus_finds_a_small_object():
    mask, plain = np.zeros((320, 320), np.uint8), Preprocessing(320, 320)
    mask[20:26, 290:296] = 255

    def draws(focus, epoch):
        recipe = make_recipe(usual_values("gcrnet", "paper") | {"crop": (64, 512), "focus": focus, "epochs": 10})
        return [
            augment(np.dstack([mask] * 3), mask, plain, recipe, np.random.default_rng(i), epoch)[1] for i in range(20)
        ]

    assert [draws(0, epoch)[0].shape[1] for epoch in (0, 6, 9)] == [64, 160, 320]
    assert sum(soft.any() for soft in draws(0, 0)) < 4 < 16 < sum(soft.any() for soft in draws(1, 0))

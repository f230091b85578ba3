import csv
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from helpers import TESTS, cli_json, contents, refusal, write_scenes

import edgesod
from edgesod.models.checkpoint import Checkpoint
from edgesod.models.pcfnet import Supervised
from edgesod.training.losses import pc_weight_loss
from edgesod.training.recipes import RECIPES


def scores(run):
    with (run / "log.csv").open() as file:
        return [float(row["s_measure"]) for row in csv.DictReader(file)]


def test_training_learns_and_keeps_the_best_validation_epoch(tiny_weights):
    history = scores(tiny_weights.parent)
    assert max(history) > 0.7
    assert Checkpoint.read(tiny_weights).notes["validation"]["epoch"] == 1 + history.index(max(history))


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


def test_a_nan_loss_stops_the_run(tiny_registered, dataset, tmp_path, monkeypatch):
    spoiled = replace(RECIPES["tiny", "edge"], loss=lambda logits, mask: logits.mean() * torch.nan)
    monkeypatch.setitem(RECIPES, ("tiny", "edge"), spoiled)
    assert "loss became nan" in refusal("train", "--model", "tiny", "--data", dataset, "--out", tmp_path)
    assert not (tmp_path / "best.safetensors").exists()


def test_training_needs_masks(tiny_registered, dataset, tmp_path):
    assert "needs a mask" in refusal("train", "--model", "tiny", "--data", dataset / "train-images", "--out", tmp_path)


def test_the_shipped_weights_fine_tune(tmp_path):
    write_scenes(tmp_path / "images", tmp_path / "masks", range(4))
    best = edgesod.train("pcfnet", weights="shipped", data=tmp_path, out=tmp_path / "run", epochs=1, input_size=96)
    tuned = edgesod.create_model("pcfnet", weights=best["checkpoint"]).head.weight
    assert 0 < (tuned - edgesod.create_model("pcfnet").head.weight).abs().max() < 0.01
    assert Checkpoint.read(tmp_path / "run/best.safetensors").preprocessing.height == 96


@pytest.mark.parametrize("paper", [True, False])
def test_the_two_finest_maps_are_weighted_by_phase_congruency(paper):
    congruency = torch.zeros(1, 1, 8, 8, requires_grad=True)
    congruency.data[..., 4:] = 1
    logits = [torch.zeros(1, 1, 8, 8, requires_grad=True) for _ in range(6)]
    pc_weight_loss(Supervised(logits, congruency), torch.ones(1, 1, 8, 8), paper=paper).backward()
    ratios = [float(side.grad[0, 0, 0, 0] / side.grad[0, 0, 0, 7]) for side in logits]
    assert ratios == pytest.approx([0 if paper else 0.5] * 2 + [1] * 4)
    assert congruency.grad is None

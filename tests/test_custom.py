"""A user's own network, unmodified."""

import numpy as np
import own_networks
import pytest
import torch
from helpers import cli, cli_json, refusal
from safetensors.torch import save_file

import edgesod
from edgesod.compiler import simplify
from edgesod.data.generated import Scene
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.graph import Builder, tidy, weights

OWN = "--model", "own_networks:Net", "--input-size", 32
RGB = resize(Scene(1).read()[0], 32, 32)


@pytest.fixture
def net():
    return own_networks.Net()


def expected(net, preprocessing, logits=True):
    with torch.no_grad():
        maps = net.eval()(torch.from_numpy(preprocessing(RGB))[None])["masks"]
    return resize(maps[0][0, 0].numpy(), 32, 32) if logits else maps[1][0].numpy()


def test_a_factory_with_a_training_checkpoint_exports(net, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save({"model": torch.nn.DataParallel(net).state_dict(), "epoch": 3}, "last.pth")
    options = "--mean", "0.5,0.4,0.3", "--std", "0.25", "--output", "masks.1", "--probabilities"
    result = cli_json("export", *OWN, "--weights", "last.pth", "--precision", "fp32", *options)
    assert result["bundle"] == "exports/own_networks.Net-custom-fp32"
    wanted = torch.from_numpy(expected(net, Preprocessing(32, 32, (0.5, 0.4, 0.3), (0.25,) * 3))).sigmoid()
    assert edgesod.load(result["bundle"]).predict(RGB) == pytest.approx(wanted.numpy(), abs=1e-4)


def test_a_module_exports_in_int8_and_is_left_as_it_was(net, dataset, tmp_path):
    net.head.bias.data -= 3
    bundle = edgesod.export(net, input_size=32, data=dataset, out=tmp_path, max_drop=0.05)
    assert (net.training, list(net(torch.zeros(2, 3, 32, 32)))) == (True, ["masks", "features"])
    assert (str(bundle), bundle.manifest["targets"]["jetson"]["int8_layers"]) == ("Net (custom) in INT8", 2)


def test_it_trains_and_its_checkpoint_imports_nothing_unasked(dataset, tmp_path):
    best = cli_json("train", *OWN, "--data", dataset, "--out", tmp_path, "--epochs", 2, "--std", 0.5)["checkpoint"]
    export = "export", "--weights", best, "--precision", "fp32", "--out", tmp_path / "bundle"
    assert "pass --model own_networks:Net" in refusal(*export)
    assert "pass --model own_networks:Net" in refusal("train", "--data", dataset, "--out", tmp_path, "--resume")
    assert cli_json(*export, *OWN[:2])["preprocessing"]["std"] == [0.5] * 3


def test_a_dry_run_lists_each_special_operator_and_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [line.split("  ") for line in cli("export", *OWN, "--dry-run").stdout.splitlines() if line.startswith("mid")]
    assert [[cell.strip() for cell in row if cell] for row in rows] == [
        ["middle", kind, sides, "matrix products", "matrix products", "SpectralFilter plugin"]
        for kind, sides in (("rfft2", "1x16x16x16"), ("irfft2", "1x16x16x9"))
    ]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("middle", "words"),
    [
        (own_networks.Branching, ["depends on the image's values", "x.mean() > 0"]),
        (own_networks.Inverting, ["linalg_inv", "torch.linalg.inv("]),
        (own_networks.Special, ["bessel_j0", "torch.special.bessel_j0(x)"]),
    ],
)
def test_what_is_unsupported_is_named_with_its_module_and_line(middle, words):
    with pytest.raises(edgesod.InputError, match=r"module middle \(.*own_networks.py, line \d+") as failure:
        edgesod.dry_run(own_networks.Net(middle), input_size=32)
    assert all(word in str(failure.value) for word in words)


def test_a_mismatch_names_the_first_layer_that_differs(tmp_path):
    with pytest.raises(edgesod.InputError, match=r"first in module middle \(TwoFaced\)"):
        edgesod.export(own_networks.Net(own_networks.TwoFaced), "fp32", input_size=32, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_a_mismatch_names_the_first_pass_that_differs(net, tmp_path, monkeypatch):
    def spoil_weights(model):
        layer = next(node for node in model.graph if node.op_type == "Conv")
        layer.replace_input_with(1, Builder(model.graph).value(weights(layer) * np.float32(1.1)))
        tidy(model)

    monkeypatch.setattr(simplify, "PASSES", (*simplify.PASSES[:4], spoil_weights, *simplify.PASSES[4:]))
    with pytest.raises(edgesod.InputError, match="first pass that differs is spoil_weights"):
        edgesod.export(net, input_size=32, untrained=True, out=tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (OWN, "--weights FILE"),
        ((*OWN[:2], "--untrained"), "Pass --input-size"),
        ((*OWN, "--weights", "other.safetensors"), "do not fit"),
        ((*OWN, "--untrained", "--output", "mask"), "Known: masks, features"),
        ((*OWN, "--untrained", "--output", "features"), "N×1×H×W"),
        ((*OWN, "--untrained", "--output", "masks.1"), "Pass --probabilities"),
        ((*OWN, "--untrained", "--probabilities"), "Drop --probabilities"),
        ((*OWN, "--untrained", "--mean", "124,116,104"), "in 0..1"),
        ((*OWN[:3], 64, "--untrained"), "fails in module middle"),
        (("--model", "own_networks:Nett", *OWN[2:], "--untrained"), "has no attribute 'Nett'"),
        (("--model", "builtins:dict", *OWN[2:], "--untrained"), "must return a torch.nn.Module"),
        (("--model", "pcfnet", "--mean", 0.5), "network of your own"),
    ],
)
def test_mistakes_are_named(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_file({"weight": torch.ones(2)}, "other.safetensors")
    assert message in refusal("export", "--precision", "fp32", *arguments)

"""Minutes each, and gigabytes of disk: `make test-slow`."""

import json
import shutil
import subprocess
import sys

import onnx_ir as ir
import pytest
import released
import torch
from helpers import TESTS, build_in_tensorrt, check_plugin_nodes, lint_tensorrt

from edgesod.data.generated import scenes
from edgesod.data.preprocess import Preprocessing
from edgesod.models.checkpoint import Checkpoint, weights_of
from edgesod.models.registry import NETWORKS, find_network
from edgesod.runtime.predictor import input_batch
from edgesod.steps.options import PRECISIONS

pytestmark = pytest.mark.slow


def export(python, folder, *arguments):
    command = [python, "-m", "edgesod", "export", "--json", *arguments]
    return json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, check=True).stdout)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", NETWORKS, ids=str)
def test_every_network_exports(network, precision, kernel_library, tmp_path):
    call = ["--model", network.name, "--size", network.size, "--untrained", "--precision", precision]
    result = export(sys.executable, tmp_path, *call)
    assert (result["verdict"], list(result["targets"])) == ("untrained", ["cpu", "jetson"])
    assert result["float_match"]["error"] <= 1e-3
    plugins = ir.load(tmp_path / result["bundle"] / "tensorrt.onnx")
    assert (len(lint_tensorrt(plugins)) > 50) == (precision == "int8")
    check_plugin_nodes(plugins, kernel_library, tmp_path)
    build_in_tensorrt(tmp_path / result["bundle"] / "tensorrt-native.onnx")
    shutil.rmtree(tmp_path / result["bundle"])


def settled(path, name, **options):
    """Random weights with normalisations that fit generated scenes, so that the maps are not all but constant."""
    network, preprocessing = find_network(name, "paper", options), Preprocessing(128, 192)
    net, images = network.build(preprocessing.size), [scene.read()[0] for scene in scenes(8)]
    torch.optim.swa_utils.update_bn([torch.from_numpy(input_batch(images, preprocessing, 8))], net)
    Checkpoint(network, preprocessing, weights_of(net)).save(path)


@pytest.mark.parametrize("name", ["udcnet", "udcnet_pvt", "dpuformer", "dafnet", "pcfnet", "gcrnet", "res2net50"])
def test_a_paper_size_with_weights_matches_pytorch_at_a_size_that_is_not_square(name, tmp_path, request):
    if name in ("pcfnet", "gcrnet"):
        settled(tmp_path / "weights", name)
    elif name == "res2net50":
        settled(tmp_path / "weights", "dafnet", backbone=name)
    else:
        torch.save(released.state_dict(request.getfixturevalue("reference"), name), tmp_path / "weights")
    call = ["--weights", "weights", "--precision", "fp32", "--input-size", "128x192", "--target", "cpu"]
    assert 0 < export(sys.executable, tmp_path, *call)["float_match"]["error"] <= 1e-3


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_plain_install_runs_the_main_job(source, tmp_path):
    requirement = f"git+{TESTS.parent.as_uri()}"
    if source == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", tmp_path, TESTS.parent], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "env"], check=True)
    python = tmp_path / "env/bin/python"
    subprocess.run([python, "-m", "pip", "install", "-q", requirement], check=True)
    targets = export(python, tmp_path, "--model", "pcfnet", "--precision", "int8")["targets"]
    assert [result["verdict_from"] for result in targets.values()] == ["recorded"] * 2
    sources = "from edgesod.runtime.plugins import *; print(library_path('10.3', '8.7'), SOURCES)"
    assert "site-packages" in subprocess.check_output([python, "-c", sources], cwd=tmp_path, text=True)

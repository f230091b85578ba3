import sys
from pathlib import Path

import numpy as np
import onnx_ir as ir
import pytest
from helpers import cli, cli_json, refusal

import edgesod
from edgesod.graph import constant
from edgesod.models.checkpoint import Checkpoint
from edgesod.training import folder


@pytest.fixture(scope="module")
def arguments(tiny_weights, dataset):
    pytest.importorskip("modelopt", reason="needs the qat extra")
    return "train", "--qat", "--weights", tiny_weights, "--data", dataset, "--set", "rate=3e-3"


@pytest.fixture(scope="module")
def tuned(arguments, tmp_path_factory):
    return cli_json(*arguments, "--out", tmp_path_factory.mktemp("qat"))["checkpoint"]


def test_the_checkpoint_is_a_plain_network_with_ranges_that_learned(tuned, tiny_weights, arguments, tmp_path):
    before, after = Checkpoint.read(tiny_weights), Checkpoint.read(Path(tuned))
    assert after.tensors.keys() == before.tensors.keys()
    assert not np.array_equal(after.tensors["body.0.weight"], before.tensors["body.0.weight"])
    still = Checkpoint.read(
        Path(cli_json(*arguments, "--out", tmp_path, "--set", "rate=0", "--epochs", 1)["checkpoint"])
    )
    assert set(after.ranges) == set(still.ranges) == {"backbone.0", "body.0", "head"}
    assert after.ranges != pytest.approx(still.ranges, rel=0.02)


def test_learned_ranges_are_the_jetsons_scales(tuned, dataset, tmp_path):
    bundle = edgesod.export(weights=tuned, data=dataset, out=tmp_path, max_drop=0.05)
    nodes = ir.load(tmp_path / "tensorrt-native.onnx").graph
    limits = [127 * float(constant(node.inputs[1])) for node in nodes if node.op_type == "QuantizeLinear"]
    assert limits == pytest.approx(list(Checkpoint.read(Path(tuned)).ranges.values()), rel=1e-3)
    assert bundle.verdict == "within"


def test_a_resumed_run_ends_with_the_same_weights_and_ranges(tuned, arguments, dataset, tmp_path, monkeypatch):
    record = folder.RunFolder.record

    def stop_after_one(self, *others):
        record(self, *others)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(folder.RunFolder, "record", stop_after_one)
        assert cli(*arguments, "--out", tmp_path).exit_code == 130
    resumed = Checkpoint.read(Path(edgesod.train(data=dataset, out=tmp_path, resume=True)["checkpoint"]))
    whole = Checkpoint.read(Path(tuned))
    assert (resumed.digest, resumed.ranges) == (whole.digest, whole.ranges)


def test_without_the_extra_it_says_how_to_install_it(tiny_weights, dataset, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "modelopt.torch", None)
    assert "pip install '.[qat]'" in refusal(
        "train", "--qat", "--weights", tiny_weights, "--data", dataset, "--out", tmp_path
    )

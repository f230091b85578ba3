"""The main job, on the shipped PCFNet."""

from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import build_in_tensorrt, cli_json, lint_tensorrt, op_types

import edgesod
from edgesod.bundle import open_bundle
from edgesod.data.datasets import open_dataset
from edgesod.data.generated import scenes
from edgesod.data.images import to_map
from edgesod.data.preprocess import resize
from edgesod.evaluate.drift import verdict
from edgesod.evaluate.metrics import score_image
from edgesod.models.registry import NETWORKS
from edgesod.quantize.record import Record
from edgesod.quantize.simulate import simulator
from edgesod.runtime.predictor import Predictor


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """INT8 by the README's command, and FP32 for batches of three."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("main"))
        cli_json("export", "--model", "pcfnet", "--precision", "int8")
        edgesod.export("pcfnet", "fp16")
        edgesod.export("pcfnet", "fp32", batch=3)
    return {name: open_bundle(folder / f"exports/pcfnet-edge-{name}") for name in ("fp32", "fp16", "int8")}


def in_pytorch(images, preprocessing):
    net = edgesod.create_model("pcfnet").eval()
    for rgb in images:
        with torch.no_grad():
            yield resize(net(torch.from_numpy(preprocessing(rgb))[None]).sigmoid()[0, 0].numpy(), *rgb.shape[:2])


@pytest.mark.parametrize("precision", ["fp16", "int8"])
def test_export_reproduces_the_recorded_graphs(bundles, precision):
    for result in bundles[precision].manifest["targets"].values():
        assert result["verdict_from"] == "recorded", "The compiler changed: run tools/ship.py to renew the record."
        assert result["recorded"]["accuracy"]["drop"] <= 0.003
        assert result["measured"]["agreement"]["objects"] >= 20  # the generated scenes have something to lose
        assert result["verdict"] == verdict(result["recorded"], 0.003) != "over"


def test_generated_scenes_fail_spoiled_scales(tmp_path):
    record = Record.read(NETWORKS[0].shipped_record)
    record.tensors = {key: replace(one, low=one.low / 4, high=one.high / 4) for key, one in record.tensors.items()}
    (path := tmp_path / "spoiled.safetensors").write_bytes(record.to_bytes())
    with pytest.raises(edgesod.OverBudgetError) as failure:
        edgesod.export("pcfnet", calibration=path, out=tmp_path / "out")
    assert not any(result["measured"]["agreement"]["holds"] for result in failure.value.manifest["targets"].values())


@pytest.mark.parametrize("source", ["generated", "real"])
def test_fp32_in_a_batch_matches_pytorch_on_each_image_alone(bundles, source, request):
    samples = (
        scenes(5)
        if source == "generated"
        else open_dataset(request.getfixturevalue("public_data") / "EORSSD").validation[:17]
    )
    images = [sample.read()[0] for sample in samples] + [np.full((50, 70, 3), level, np.uint8) for level in (0, 200)]
    predictor = edgesod.load(bundles["fp32"])
    for actual, expected, rgb in zip(
        predictor.predict_batch(images), in_pytorch(images, predictor.preprocessing), images, strict=True
    ):
        assert np.percentile(np.abs(actual - expected), 99.9) <= 1e-3
        assert np.abs(actual - predictor.predict(rgb)).max() <= 1e-4


@pytest.mark.slow
def test_int8_meets_the_budget_on_the_test_split(bundles, public_data, tmp_path):
    data, bundle = public_data / "EORSSD", bundles["int8"]
    cli_json("predict", bundle.path, data / "test-images", "--out", tmp_path)
    cpu = cli_json("eval", "--maps", tmp_path, "--masks", data / "test-labels")["s_measure"]
    images, masks = zip(*(sample.read() for sample in open_dataset(data).test), strict=True)

    def s_measure(maps):
        return np.mean([score_image(to_map(one), mask).s_measure for one, mask in zip(maps, masks, strict=True)])

    jetson = Predictor(simulator(ir.load(bundle.path / "tensorrt-native.onnx")), bundle.preprocessing)
    floor = max(0.90, s_measure(in_pytorch(images, bundle.preprocessing)) - 0.003)
    assert cpu >= floor
    assert s_measure(map(jetson.predict, images)) >= floor


def test_the_int8_jetson_graphs_pass_the_lint(bundles):
    bundle = bundles["int8"]
    facts = bundle.manifest["targets"]["jetson"]
    for name in ("tensorrt-native.onnx", "tensorrt.onnx"):
        model = ir.load(bundle.path / name)
        assert len(lint_tensorrt(model)) == facts["int8_layers"]
    assert [op_types(model).count(kind) for kind in ("FFT", "SpectralFilter", "DynamicConv")] == [0, 1, 15]
    wide = {
        node.outputs[0].name for node in model.graph if node.op_type == "Conv" and node.outputs[0].dtype.name == "FLOAT"
    }
    assert wide <= facts["fp32_nodes"].keys()
    assert facts["int8_mac_share"] > 0.8


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_builds_the_native_graph(bundles, precision):
    build_in_tensorrt(bundles[precision].path / "tensorrt-native.onnx")

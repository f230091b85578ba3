"""The main job on the shipped PCFNet, and the other networks' records."""

import json
import re
import shlex
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import TESTS, build_in_tensorrt, cli_json, lint_tensorrt, op_types, write_geotiff, write_scenes

import edgesod
from edgesod.bundle import open_bundle
from edgesod.cli import main
from edgesod.data.datasets import open_dataset
from edgesod.data.generated import Scene, scenes
from edgesod.data.images import to_map
from edgesod.data.preprocess import resize
from edgesod.evaluate.drift import verdict
from edgesod.evaluate.metrics import score_image
from edgesod.graph import fingerprint
from edgesod.models.checkpoint import find_weights
from edgesod.models.registry import NETWORKS
from edgesod.quantize.record import Record
from edgesod.quantize.simulate import simulator
from edgesod.runtime.executable import this_cpu
from edgesod.runtime.predictor import Predictor
from edgesod.steps import machine_code
from edgesod.steps.compile import compile_float
from edgesod.steps.evidence import Evidence
from edgesod.steps.options import PRECISIONS, Options
from edgesod.steps.precision import lower_targets
from edgesod.steps.subject import Subject


@pytest.fixture(scope="module")
def bundles(tmp_path_factory):
    """INT8 and FP16 by the commands on the README's first screen, and FP32 for batches of three."""
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder := tmp_path_factory.mktemp("main"))
        write_scenes(folder / "my-photos", None, range(2))
        for command in readme_commands()[0]:
            cli_json(*command)
        edgesod.export("pcfnet", "fp32", batch=3)
    return {name: open_bundle(folder / f"exports/pcfnet-edge-{name}") for name in ("fp32", "fp16", "int8")}


def readme_commands():
    """The arguments of each edgesod command, by block."""
    blocks = re.findall(r"```sh\n(.*?)```", (TESTS.parent / "README.md").read_text("utf-8"), re.DOTALL)
    lines = [re.findall(r"(?:^|runs: )edgesod (.*)", block, re.MULTILINE) for block in blocks]
    return [[shlex.split(line, comments=True) for line in block] for block in lines]


def test_the_readmes_commands_work(bundles, monkeypatch):
    monkeypatch.chdir(folder := bundles["int8"].path.parents[1])
    assert sorted(path.name for path in (folder / "maps").iterdir()) == ["0000.png", "0001.png"]
    assert "fly exports/pcfnet-edge-" in (folder / "report.html").read_text("utf-8")
    rgb, mask = Scene(0).draw()
    write_geotiff(folder / "scene.tif", rgb)
    for command in readme_commands()[1]:
        if command[0] == "predict" and "scene.tif" in command:
            cli_json(*command)
        else:  # these need a camera, a board or minutes, and other tests run their like
            main.commands[command[0]].make_context(command[0], command[1:])
    found = json.loads((folder / "found/scene.geojson").read_text())["features"]
    assert sum(one["properties"]["area_pixels"] for one in found) == pytest.approx(mask.sum(), rel=0.3)


@pytest.mark.parametrize("network", [one for one in NETWORKS[1:] if one.size == "edge"], ids=str)
def test_each_record_holds_the_drift_of_every_graph_of_its_network(network, monkeypatch):
    subject, record = (
        Subject.of(*find_weights(network.name, None, "shipped"), None, 1),
        Record.read(network.shipped_record),
    )
    assert record.mismatch(subject.checkpoint.digest, subject.reference.preprocessing) is None
    compiled = compile_float(subject.reference, [], {})
    for precision in reversed(PRECISIONS):
        lowered = lower_targets(compiled, subject.reference, record, Evidence((), ""), Options(precision))
        if precision == "int8":
            assert lowered[0].facts["route"] == "machine code" or not this_cpu()
            monkeypatch.setattr(machine_code, "try_machine_code", lambda *_: "once is enough")
        for one in lowered:
            drift = record.drift.get(fingerprint(one.judged))
            assert drift, "The compiler changed: run tools/ship.py to renew the record."
            assert drift["accuracy"]["drop"] <= {"int8": 0.003}.get(precision, 0.0005)
            assert verdict(drift, 0.003) != "over"


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("network", [one for one in NETWORKS if one.size == "edge"], ids=str)
def test_every_shipped_network_exports_with_no_other_argument(network, precision, tmp_path):
    targets = cli_json("export", "--model", network.name, "--precision", precision, "--out", tmp_path)["targets"]
    assert [result["verdict_from"] for result in targets.values()] == ["recorded"] * 2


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
    assert facts["int8_mac_share"] > 0.9


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_tensorrt_builds_the_native_graph(bundles, precision):
    build_in_tensorrt(bundles[precision].path / "tensorrt-native.onnx")

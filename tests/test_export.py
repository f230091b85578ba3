import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
from helpers import TESTS, Function, cli, cli_json, contents, refusal, write_scenes

import edgesod
from edgesod import bundle as bundles
from edgesod.data.preprocess import Preprocessing
from edgesod.models.checkpoint import Checkpoint
from edgesod.models.registry import NETWORKS
from edgesod.quantize.record import Record
from edgesod.steps.evidence import gather_evidence
from edgesod.steps.options import Options
from edgesod.steps.targets import Lowered


@pytest.fixture
def record(tiny_bundle):
    return tiny_bundle.path / "calibration.safetensors"


@pytest.fixture
def earlier(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "bundle")


def test_the_bundle_is_whole_and_its_figures_are_those_of_its_files(tiny_bundle, dataset, tmp_path):
    assert {path.name for path in tiny_bundle.path.iterdir()} - {"devices"} == {
        "manifest.json", "cpu.onnx", "tensorrt.onnx", "tensorrt-native.onnx", "report.html", "calibration.safetensors",
        "reference.npz", "curves.json", "cpu-plain.onnx",
    }  # fmt: skip
    cpu, jetson = (tiny_bundle.manifest["targets"][target]["measured"] for target in ("cpu", "jetson"))
    assert (tiny_bundle.verdict, cpu["data"], cpu["simulated"], jetson["simulated"]) == (
        "within",
        "harbours test split",
        False,
        True,
    )
    cli_json("predict", tiny_bundle.path, dataset / "test-images", "--out", tmp_path)
    saved = cli_json("eval", "--maps", tmp_path, "--masks", dataset / "test-labels")
    assert saved == pytest.approx(cpu["accuracy"]["exported"], abs=1e-9)
    assert (
        cli_json("eval", tiny_bundle.path, "--data", dataset)["s_measure"] == cpu["accuracy"]["exported"]["s_measure"]
    )
    page = (tiny_bundle.path / "report.html").read_text("utf-8")
    assert all(f"{cpu['accuracy'][side]['s_measure']:.4f}" in page for side in ("float", "exported"))
    assert all(word in page for word in ("ONNX Runtime", "simulated", "4 with an empty mask", "Layers left in float"))
    assert not any(str(dataset.parent).encode() in content for content in contents(tiny_bundle.path).values())


def test_a_record_gives_the_same_graphs_and_lends_its_verdict(tiny_bundle, tiny_weights, record, tmp_path):
    again = edgesod.export(weights=tiny_weights, calibration=record, out=tmp_path, max_drop=0.05)
    assert again.verdict == "within"
    for target, result in again.manifest["targets"].items():
        assert result["fingerprint"] == tiny_bundle.manifest["targets"][target]["fingerprint"]
        assert (result["verdict_from"], result["measured"]["data"]) == ("recorded", "generated scenes")


def test_another_graph_does_not_borrow_the_recorded_verdict(tiny_weights, record, tmp_path):
    other = edgesod.export(weights=tiny_weights, calibration=record, out=tmp_path, max_drop=0.05, batch=2, target="cpu")
    assert (other.verdict, other.manifest["targets"]["cpu"]["recorded"]) == ("unconfirmed", None)
    assert not (tmp_path / "tensorrt.onnx").exists()


def test_a_tight_budget_keeps_layers_in_float(tiny_weights, dataset, tmp_path):
    result = cli(
        "export", "--weights", tiny_weights, "--data", dataset / "train-images", "--out", tmp_path, "--max-drop", 0
    )
    kept = bundles.open_bundle(tmp_path).manifest["targets"]["cpu"]["float_layers"]
    assert len(kept) == 1
    assert kept[0] in result.stdout
    assert kept[0] in (tmp_path / "report.html").read_text("utf-8")
    assert "UNCONFIRMED" in result.stdout


def test_spoiled_scales_exit_with_1_and_leave_the_earlier_bundle(tiny_weights, record, earlier, tmp_path):
    spoiled = Record.read(record)
    spoiled.tensors = {key: replace(one, low=one.low / 20, high=one.high / 20) for key, one in spoiled.tensors.items()}
    (path := tmp_path / "spoiled.safetensors").write_bytes(spoiled.to_bytes())
    before = contents(earlier)
    result = cli("export", "--weights", tiny_weights, "--calibration", path, "--out", earlier, "--json")
    assert result.exit_code == 1
    assert {target["verdict"] for target in json.loads(result.stdout)["targets"].values()} == {"over"}
    assert "OVER" in (tmp_path / "bundle-rejected.html").read_text("utf-8")
    assert contents(earlier) == before


def test_an_untrained_bundle_says_so(tiny_registered, tmp_path):
    assert (
        "UNTRAINED"
        in cli("export", "--model", "tiny", "--untrained", "--out", tmp_path, "--input-size", "32x48").stdout
    )
    timed = cli("bench", tmp_path, "--seconds", 0.01).stdout
    assert "tiny (edge, untrained) in INT8, input 1x3x32x48" in timed


def test_without_data_fp16_uses_generated_scenes_and_int8_refuses(tiny_weights, tmp_path):
    assert "--data DIR" in refusal("export", "--weights", tiny_weights, "--out", tmp_path)
    half = edgesod.export(weights=tiny_weights, precision="fp16", out=tmp_path)
    assert (half.verdict, half.manifest["calibration"]["data"]) == ("unconfirmed", "generated scenes")
    generated = tmp_path / "calibration.safetensors"
    assert "real imagery" in refusal("export", "--weights", tiny_weights, "--calibration", generated, "--out", tmp_path)


def test_stale_or_missing_calibration_is_refused(tiny_weights, record, tmp_path):
    checkpoint = Checkpoint.read(tiny_weights)
    checkpoint.tensors["head.bias"] = checkpoint.tensors["head.bias"] + 1e-3
    checkpoint.save(other := tmp_path / "other.safetensors")
    (tmp_path / "empty").mkdir()
    for arguments, message in [
        ([other, "--calibration", record], "made for other weights"),
        ([tiny_weights, "--calibration", record, "--input-size", 32], "input size 64x64, not 32x32"),
        ([tiny_weights, "--calibration", tmp_path / "missing"], "There is no calibration"),
        ([tiny_weights, "--data", tmp_path / "empty"], "There are no images"),
        ([tiny_weights, "--data", tmp_path / "missing"], "There is no folder"),
    ]:
        assert message in refusal("export", "--out", tmp_path / "out", "--weights", *arguments)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("part", "judged"), [("", 32), ("train-images", 20)])
def test_the_judge_sees_no_image_that_chose_anything(dataset, part, judged):
    evidence = gather_evidence(NETWORKS[0], "other", Preprocessing(64, 64), dataset / part, None, Options())
    assert len(evidence.judge) == judged
    assert evidence.calibration
    assert evidence.search
    assert not set(evidence.judge) & {*evidence.calibration, *evidence.search}


def test_a_few_images_judge_the_shipped_record(tmp_path):
    write_scenes(tmp_path, None, range(5))
    shipped = Checkpoint.read(NETWORKS[0].shipped_weights)
    evidence = gather_evidence(NETWORKS[0], shipped.digest, shipped.preprocessing, tmp_path, None, Options())
    assert (evidence.record.data, len(evidence.judge), len(evidence.calibration)) == ("EORSSD", 5, 0)


def test_export_replaces_only_a_bundle(tiny_registered, earlier, tmp_path):
    (photos := tmp_path / "photos").mkdir()
    (photos / "manifest.json").write_text('{"name": "a web app"}')
    (earlier / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    for out, message in [(photos, "not a bundle"), (earlier, "notes.txt"), (earlier / "notes.txt", "is a file")]:
        assert message in refusal("export", "--model", "tiny", "--untrained", "--out", out)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("exchange", [True, False])
def test_a_new_bundle_replaces_the_old_one_whole(earlier, exchange, monkeypatch):
    if not exchange:
        monkeypatch.setattr(bundles.ctypes, "CDLL", lambda name: None)
    bundles.write_bundle(earlier, bundles.open_bundle(earlier).manifest, {"cpu.onnx": b"new"})
    assert sorted(map(str, contents(earlier.parent))) == ["bundle/cpu.onnx", "bundle/manifest.json"]


def test_a_kill_while_writing_leaves_the_earlier_bundle(earlier):
    before = contents(earlier)
    script = (
        "import os, signal, sys; from pathlib import Path; from edgesod import bundle\n"
        "bundle.write_json = lambda *_: os.kill(os.getpid(), signal.SIGKILL)\n"
        "bundle.write_bundle(Path(sys.argv[1]), {}, {'cpu.onnx': b'new'})"
    )
    assert subprocess.run([sys.executable, "-c", script, earlier], cwd=TESTS).returncode == -signal.SIGKILL
    assert contents(earlier) == before


def test_a_folders_name_stays_text_in_the_report(tiny_weights, tmp_path):
    write_scenes(data := tmp_path / "<img src=x>", None, range(3))
    edgesod.export(weights=tiny_weights, precision="fp32", data=data, out=tmp_path / "out")
    page = (tmp_path / "out/report.html").read_text("utf-8")
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page


@pytest.mark.parametrize("spoiled", ["cpu.onnx", "cpu-plain.onnx"])
def test_either_of_the_cpus_graphs_can_fail_an_export(spoiled, tmp_path, monkeypatch):
    backend = Lowered.backend

    def wrong(lowered):
        if lowered.name != spoiled or not lowered.facts.get("route"):
            return backend(lowered)
        return Negated(backend(lowered))

    monkeypatch.setattr(Lowered, "backend", wrong)
    with pytest.raises(edgesod.OverBudgetError) as failure:
        edgesod.export(Function(lambda x: 9 * x[:, :1]), "fp32", input_size=32, target="cpu", out=tmp_path / "out")
    result = failure.value.manifest["targets"]["cpu"]
    assert (result["graph"], [other["verdict"] for other in result["other_graphs"]]) == (spoiled, ["unconfirmed"])


class Negated:
    def __init__(self, backend):
        self.backend, self.input_shape = backend, backend.input_shape

    def __call__(self, batch):
        return 1 - self.backend(batch)

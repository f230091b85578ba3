"""The way onto a Jetson, against stand-ins for its driver, TensorRT and sensors. No real engine runs here."""

import json
import os
import shutil
import subprocess
import sys

import cv2
import msgspec
import numpy as np
import pytest
from board.fake_driver import SOURCE
from helpers import TESTS, cli, cli_json, contents, refusal

from edgesod.runtime import jetson
from edgesod.runtime.plugins import library_path

ORIN_NX = (
    "01-04-2027 10:00:00 RAM 2448/15656MB (lfb 9x4MB) CPU [3%@729,1%@729,off] GR3D_FREQ 37%@[1300] "
    "cv0@-256C cpu@48.5C gpu@51.25C VDD_IN 8000mW/5000mW VDD_CPU_GPU_CV 3000mW/900mW VDD_SOC 1500mW/1400mW"
)
AGX_ORIN = "tj@44C VDD_GPU_SOC 4000mW/1mW VDD_CPU_CV 1000mW/1mW VIN_SYS_5V0 3000mW/1mW VDDQ_VDD2_1V8AO 700mW/1mW"
THOR = "GR3D_FREQ @[314,314,314] gpu@39C VDD_GPU 2mW/2mW/9mW VDD_CPU_SOC_MSS 3mW VIN_SYS_5V0 5mW VIN 20000mW/1mW/1mW"


@pytest.fixture(scope="module")
def board(tmp_path_factory):
    """Runs `edgesod` on the stand-in board, whose plugin library is built already."""
    root = tmp_path_factory.mktemp("board")
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", root / "libcuda.so.1"]
    subprocess.run(compiler, input=SOURCE, text=True, check=True)
    scripts = {"tegrastats": f"while :; do echo '{ORIN_NX}'; sleep 0.1; done", "nvpmodel": "echo 'NV Power Mode: 15W'"}
    for name, script in scripts.items():
        (root / name).write_text(f"#!/bin/sh\n{script}\n")
        (root / name).chmod(0o755)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(root / "cache"))
        (library := library_path("10.3.0", "8.7")).parent.mkdir(parents=True)
        library.touch()
    environment = os.environ | {
        "PYTHONPATH": str(TESTS / "board"),
        "LD_LIBRARY_PATH": str(root),
        "PATH": f"{root}{os.pathsep}{os.environ['PATH']}",
        "XDG_CACHE_HOME": str(root / "cache"),
    }

    def run(*arguments, expect=0, with_torch=False, **changes):
        start = [TESTS / "tiny.py"] if with_torch else ["-m", "edgesod"]
        command = [sys.executable, *start, *arguments, "--json"]
        done = subprocess.run(command, env=environment | changes, cwd=root, capture_output=True, text=True)
        assert done.returncode == expect, done.stderr
        assert "Traceback" not in done.stderr
        return done.stderr if expect else json.loads(done.stdout) | {"stderr": done.stderr}

    return run


@pytest.fixture(scope="module")
def built(board, tiny_bundle, tmp_path_factory):
    bundle = shutil.copytree(tiny_bundle, tmp_path_factory.mktemp("built") / "on board")
    return bundle, board("build", bundle, FAKE_NATIVE="slow")


@pytest.fixture
def copy(built, tmp_path):
    return shutil.copytree(built[0], tmp_path / "moved")


def test_the_faster_right_engine_is_kept_and_used_after_a_move(board, built, copy, dataset, tmp_path):
    result = built[1]
    assert result["ops"] == "plugins"
    assert all(0 < one["distance"] < one["tolerance"] for one in result["trials"].values())
    maps = {}
    for backend, option in (("tensorrt", []), ("cpu", ["--backend", "cpu"])):
        assert (
            board("predict", copy, dataset / "test-images", "--out", tmp_path / backend, *option)["backend"] == backend
        )
        maps[backend] = np.float32([cv2.imread(str(path), 0) for path in sorted((tmp_path / backend).iterdir())])
    assert 0 < np.abs(maps["cpu"] - maps["tensorrt"]).mean() < 0.1 * maps["cpu"].mean()


@pytest.mark.parametrize(("fault", "message"), [("wrong", "tolerance"), ("crash", "status -6")])
def test_a_bad_engine_is_rejected_aloud_though_it_is_faster(board, copy, fault, message):
    result = board("build", copy, FAKE_PLUGINS=fault, FAKE_NATIVE="slow")
    assert result["ops"] == "native"
    assert "REJECTED the plugins engine" in result["stderr"]
    assert message in result["trials"]["plugins"]["rejected"]
    assert [str(path) for path in copy.rglob("*.engine")] == [result["engine"]]


def test_with_no_right_engine_the_build_fails_and_the_earlier_one_stays(board, copy):
    before = contents(copy)
    assert "none was kept" in board("build", copy, "--ops", "native", expect=3, FAKE_NATIVE="nan")
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("changes", "messages"),
    [
        ({"FAKE_VERSION": "11.4.1"}, ["TensorRT 10.3.0", "TensorRT 11.4.1"]),
        ({"FAKE_GPU": "NVIDIA Thor"}, ["NVIDIA Thor", "only for orin"]),
        ({"XDG_CACHE_HOME": "empty"}, ["libedgesod_plugins.so is missing"]),
        ({}, ["truncated"]),
    ],
)
def test_an_engine_that_cannot_load_is_refused_before_loading(board, copy, changes, messages):
    if not changes:
        (engine,) = copy.rglob("*.engine")
        engine.write_bytes(engine.read_bytes()[:-1])
    message = board("bench", copy, expect=2, FAKE_PLUGINS="crash", **changes)
    assert all(part in message for part in [*messages, f"edgesod build {copy}"])


def test_bench_reports_energy_and_the_baseline(board, copy, tiny_weights):
    call = ["bench", copy, "--seconds", "0.2", "--baseline", "torch-tensorrt", "--weights", tiny_weights]
    result = board(*call, with_torch=True, FAKE_PLUGINS="slow")
    power = result["power"]
    assert (power["watts"], power["temperature_c"], power["mode"]) == (8, 51.25, "15W")
    assert power["joules_per_image"] >= 8 * 0.02
    assert result["latency"]["torch-tensorrt"]["runs"] > 0
    assert result["baseline"]["distance"] < 1e-3
    assert len(list(copy.glob("devices/*orin-with-8-sms*/bench.json"))) == 1
    assert "no converter" in board(*call, with_torch=True, FAKE_BASELINE="fail")["baseline"]["failed"]


def test_export_builds_where_there_is_a_gpu(board, tiny_weights, tmp_path):
    board(
        "export", "--weights", tiny_weights, "--precision", "fp16", "--batch", "3", "--out", tmp_path, with_torch=True
    )
    assert len(list(tmp_path.rglob("*.engine"))) == 1


@pytest.mark.parametrize(("line", "watts"), [(ORIN_NX, 8), (AGX_ORIN, 8), (THOR, 20), ("VDD_OTHER 5mW", None)])
def test_each_boards_total_power(line, watts):
    assert jetson.read_sensors([line])["watts"] == watts


def test_power_is_the_mean_of_present_values():
    assert jetson.read_sensors([ORIN_NX, ORIN_NX.replace("8000mW", "10000mW")])["watts"] == 9


@pytest.fixture
def jetson_tree(tmp_path, monkeypatch):
    for name, text in {
        "etc/nv_tegra_release": "# R41 (release), REVISION: 7.3, GCID: 1, BOARD: generic, EABI: aarch64\n",
        "proc/device-tree/model": "NVIDIA Jetson Future Developer Kit\0",
        "var/lib/dpkg/status": "Package: a\nVersion: 1\n\nPackage: nvidia-jetpack\nStatus: ok\nVersion: 9.1+b7\n",
        "usr/lib/python3.14/dist-packages/tensorrt/__init__.py": "",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(jetson, "ROOT", tmp_path)
    monkeypatch.setitem(sys.modules, "tensorrt", None)
    return tmp_path


def test_doctor_accepts_an_unknown_release_and_finds_a_hidden_tensorrt(jetson_tree):
    def checks():
        return {one["name"]: one for one in cli_json("doctor")["checks"]}

    found = checks()
    assert found["board"]["found"] == "NVIDIA Jetson Future Developer Kit"
    assert (found["JetPack"]["ok"], found["JetPack"]["found"]) == (True, "9.1+b7, Jetson Linux 41.7")
    assert "--system-site-packages" in found["TensorRT"]["fix"]
    assert "cannot  build and run engines" in cli("doctor").stdout
    (jetson_tree / "etc/nv_tegra_release").write_text("# R35 (release), REVISION: 4.1\n")
    assert "6.1 or later" in checks()["JetPack"]["fix"]


def test_a_jetson_never_falls_back_to_its_cpu(jetson_tree, tiny_bundle):
    for command in ("bench", "build"):
        assert "edgesod doctor" in refusal(command, tiny_bundle.path)


def test_the_devices_requirements_are_the_packages_own():
    listed = [line for line in (TESTS.parent / "deploy/requirements.txt").read_text().splitlines() if line[0] != "#"]
    assert (
        listed
        == msgspec.toml.decode((TESTS.parent / "pyproject.toml").read_text())["project"]["dependencies"][: len(listed)]
    )

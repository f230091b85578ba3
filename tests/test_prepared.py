"""The CPU's graphs, stored as ONNX Runtime rewrites them on one machine."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import cli, contents, refusal

import edgesod
from edgesod.data.generated import Scene
from edgesod.runtime import prepared

RGB = Scene(0).read()[0]


@pytest.fixture
def copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "copy")


@pytest.fixture
def run(monkeypatch):
    """A bundle's map, and whether it came from a prepared graph."""
    session, graphs = onnxruntime.InferenceSession, []
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda graph, *more, **named: graphs.append(graph) or session(graph, *more, **named),
    )
    return lambda bundle: (edgesod.load(bundle, 1).predict(RGB), isinstance(graphs[-1], str))


def test_export_prepares_a_graph_that_gives_the_very_same_map(copy, run):
    quick, was_prepared = run(copy)
    shutil.rmtree(copy / "devices")
    before = contents(copy)
    plain, still_prepared = run(copy)
    assert (was_prepared, still_prepared) == (True, False)
    assert np.array_equal(quick, plain)
    assert contents(copy) == before


@pytest.mark.parametrize(
    ("owner", "name", "other"),
    [
        (onnxruntime, "get_build_info", lambda: "another build"),
        (np, "show_config", lambda mode: {"SIMD Extensions": {"found": ["other"]}}),
        (prepared, "describe_device", lambda threads: {"name": "another chip"}),
    ],
)
def test_another_machine_opens_the_bundles_own_graph_until_it_builds(copy, run, monkeypatch, owner, name, other):
    with monkeypatch.context() as elsewhere:
        elsewhere.setattr(owner, name, other)
        assert not run(copy)[1]
        assert "Prepared" in cli("build", copy, "--backend", "cpu").stdout
        assert run(copy)[1]
    assert run(copy)[1]


def test_a_damaged_one_is_passed_over_and_replaced(copy, run):
    expected = run(copy)[0]
    for path in (stored := list(copy.glob("devices/prepared/*/*"))):
        path.write_bytes(path.read_bytes()[:-9])
    actual, was_prepared = run(copy)
    assert np.array_equal(actual, expected)
    assert not was_prepared
    edgesod.build(copy, backend="cpu")
    assert run(copy)[1]
    assert len(list(copy.glob("devices/prepared/*/*"))) == len(stored)


def test_that_of_another_bundle_is_never_opened(copy, red_bundle, run):
    shutil.rmtree(copy / "devices")
    shutil.copytree(red_bundle / "devices", copy / "devices")
    assert not run(copy)[1]


@pytest.mark.parametrize("name", ["säule", os.fsdecode(b"s\xe4ule")], ids=["utf-8", "latin-1"])
def test_a_bundle_opens_from_a_folder_with_any_name(copy, name):
    expected = edgesod.load(copy, 1).predict(RGB)
    assert np.array_equal(edgesod.load(copy.rename(copy.with_name(name)), 1).predict(RGB), expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_predictor_outlives_its_bundles_files(copy, threads):
    expected, predictor = edgesod.load(copy, 1).predict(RGB), edgesod.load(copy, threads)
    for path in filter(Path.is_file, copy.rglob("*")):
        path.write_bytes(b"")
    for actual in predictor.predict_batch([RGB] * 4):
        assert np.allclose(actual, expected, atol=1e-5)


def test_a_prepared_graph_does_not_hide_a_damaged_bundle(copy):
    (copy / "cpu.onnx").write_bytes(b"")
    for threads in (1, 2):
        with pytest.raises(edgesod.InputError, match="checksum"):
            edgesod.load(copy, threads)


def test_ops_are_for_tensorrt_alone(copy):
    assert "--ops" in refusal("build", copy, "--backend", "cpu", "--ops", "native")

"""What a bundle stores for one machine: signed machine code, or else the graph as ONNX Runtime rewrites it."""

import os
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from helpers import cli, contents, needs_machine_code, refusal

import edgesod
from edgesod import building
from edgesod.bundle import Bundle
from edgesod.data.generated import Scene
from edgesod.runtime import prepared
from edgesod.runtime.executable import Cpu
from edgesod.runtime.native_backend import NativeBackend

RGB = Scene(0).read()[0]
CODE, GRAPH, OWN = "machine code", "a prepared graph", "the bundle's own graph"


@pytest.fixture(params=[pytest.param(CODE, marks=needs_machine_code), GRAPH])
def kind(request, monkeypatch):
    if request.param == GRAPH:  # as on a device, with its light install
        monkeypatch.setattr(building, "find_spec", lambda name: None)
    return request.param


@pytest.fixture
def copy(tiny_bundle, tmp_path):
    return shutil.copytree(tiny_bundle, tmp_path / "copy")


@pytest.fixture
def built(copy, kind):
    if kind == GRAPH:
        shutil.rmtree(copy / "devices")
        assert "needs a full install" in cli("build", copy, "--backend", "cpu").stdout
    return copy


@pytest.fixture
def run(monkeypatch):
    """A bundle's map, and what it came from."""
    session, graphs = onnxruntime.InferenceSession, []
    monkeypatch.setattr(
        onnxruntime,
        "InferenceSession",
        lambda graph, *more, **named: graphs.append(graph) or session(graph, *more, **named),
    )

    def run(bundle):
        predictor = edgesod.load(bundle, 1)
        source = CODE if isinstance(predictor.backend, NativeBackend) else GRAPH if isinstance(graphs[-1], str) else OWN
        return predictor.predict(RGB), source

    return run


def test_what_is_stored_gives_the_map_of_the_bundles_own_graph(built, kind, run):
    quick, source = run(built)
    shutil.rmtree(built / "devices")
    before = contents(built)
    plain, afterwards = run(built)
    assert (source, afterwards) == (kind, OWN)
    assert np.abs(quick - plain).mean() <= (0.003 if kind == CODE else 0)
    assert contents(built) == before


def test_another_machine_opens_the_bundles_own_graph_until_it_builds(built, kind, run, monkeypatch):
    changes = [
        (onnxruntime, "get_build_info", lambda: "another build"),
        (np, "show_config", lambda mode: {"SIMD Extensions": {"found": ["other"]}}),
        (prepared, "describe_device", lambda threads: {"name": "another chip"}),
    ]
    for change in changes if kind == GRAPH else [(prepared, "this_cpu", lambda: Cpu("other", ""))]:
        with monkeypatch.context() as elsewhere:
            elsewhere.setattr(*change)
            assert run(built)[1] == OWN
            assert "Prepared" in cli("build", built, "--backend", "cpu").stdout
            assert run(built)[1] == kind
        assert run(built)[1] == kind


def test_a_damaged_one_is_passed_over_and_replaced(built, kind, run):
    expected = run(built)[0]
    (path,) = built.glob("devices/prepared/*/*")
    path.write_bytes(path.read_bytes()[:-9])
    assert run(built)[1] == OWN
    edgesod.build(built, backend="cpu")
    actual, source = run(built)
    assert np.array_equal(actual, expected)
    assert source == kind
    assert len(list(built.glob("devices/prepared/*/*"))) == 1


@needs_machine_code
def test_code_from_another_user_never_runs(copy, run, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    assert run(copy)[1] == OWN
    assert not (tmp_path / "cache").exists()
    theirs = shutil.copytree(copy / "devices", tmp_path / "theirs")
    edgesod.build(copy, backend="cpu")
    assert run(copy)[1] == CODE
    assert (tmp_path / "cache/edgesod/signing-key").stat().st_mode & 0o077 == 0
    shutil.rmtree(copy / "devices")
    theirs.rename(copy / "devices")
    assert run(copy)[1] == OWN


@needs_machine_code
def test_without_a_place_for_the_key_a_graph_is_prepared(copy, run, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(copy / "manifest.json"))
    assert "cannot be signed" in cli("build", copy, "--backend", "cpu").stdout
    assert run(copy)[1] == GRAPH


def test_a_user_without_a_home_can_predict(copy, run, monkeypatch):
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    monkeypatch.setattr(os.path, "expanduser", lambda path: path)
    assert run(copy)[1] != CODE


def test_that_of_another_bundle_is_never_opened(copy, red_bundle, run):
    (own,), (foreign,) = (list(bundle.glob("devices/prepared/*/*")) for bundle in (copy, red_bundle))
    shutil.copytree(red_bundle / "devices", copy / "devices", dirs_exist_ok=True)
    own.unlink()
    assert run(copy)[1] == OWN
    if run(red_bundle)[1] == CODE:
        shutil.copy(foreign, own.parent)
        assert run(copy)[1] == OWN


@pytest.mark.parametrize("name", ["säule", os.fsdecode(b"s\xe4ule")], ids=["utf-8", "latin-1"])
def test_a_bundle_opens_from_a_folder_with_any_name(built, name):
    expected = edgesod.load(built, 1).predict(RGB)
    assert np.array_equal(edgesod.load(built.rename(built.with_name(name)), 1).predict(RGB), expected)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_predictor_outlives_its_bundles_files(built, threads):
    expected, predictor = edgesod.load(built, 1).predict(RGB), edgesod.load(built, threads)
    for path in filter(Path.is_file, built.rglob("*")):
        path.write_bytes(b"")
    for actual in predictor.predict_batch([RGB] * 4):
        assert np.allclose(actual, expected, atol=1e-5)


def test_what_is_stored_does_not_hide_a_damaged_bundle(built):
    (built / "cpu.onnx").write_bytes(b"")
    for threads in (1, 2):
        with pytest.raises(edgesod.InputError, match="checksum"):
            edgesod.load(built, threads)


@needs_machine_code
def test_graphs_that_do_not_run_are_hashed_only_once_they_are_touched(copy, run, monkeypatch):
    hashed, check = [], Bundle.check
    monkeypatch.setattr(Bundle, "check", lambda own, name: hashed.append(name) or check(own, name))
    assert (run(copy)[1], hashed) == (CODE, ["cpu.onnx", "cpu-plain.onnx"])
    edgesod.build(copy, backend="cpu")
    hashed.clear()
    moved = copy.rename(copy.with_name("moved"))
    assert (run(moved)[1], hashed) == (CODE, [])

    before = (graph := moved / "cpu-plain.onnx").stat()
    graph.write_bytes(graph.read_bytes()[::-1])
    os.utime(graph, ns=(before.st_atime_ns, before.st_mtime_ns))
    with pytest.raises(edgesod.InputError, match="checksum"):
        edgesod.load(moved)


@needs_machine_code
@pytest.mark.parametrize("share", [0.25, 0.75])
def test_the_signature_covers_both_halves_of_the_code(copy, run, share):
    (path,) = copy.glob("devices/prepared/*/*")
    content = bytearray(path.read_bytes())
    content[int(share * len(content))] ^= 1
    path.write_bytes(content)
    assert run(copy)[1] == OWN


def test_ops_are_for_tensorrt_alone(copy):
    assert "--ops" in refusal("build", copy, "--backend", "cpu", "--ops", "native")

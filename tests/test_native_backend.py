"""Machine code on several threads, and whether an export keeps it."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import Function, assert_close, compiled, lowered, native, needs_machine_code, noise
from native_graphs import GRID, graph_of
from torch import nn

import edgesod
from edgesod.data.generated import Scene
from edgesod.data.preprocess import Preprocessing
from edgesod.native import trial
from edgesod.native.expressions import UnsupportedError
from edgesod.runtime.helper import beside
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.onnx_backend import OnnxBackend

pytestmark = needs_machine_code
SIDES = (1, 3, 45, 52)


@pytest.fixture(scope="module")
def plain():
    layers = [layer for width in (3, 32, 32) for layer in (nn.Conv2d(width, 32, 3, padding=1), nn.ReLU())]
    net = nn.Sequential(*layers, nn.Conv2d(32, 1, 1), nn.Sigmoid())
    return lowered(compiled(net, x := noise(*SIDES)), "cpu", "int8", [3 * x], plain=True)


@pytest.fixture(scope="module")
def backend(plain):
    return native(plain.judged)


@pytest.mark.parametrize("threads", [2, 3, 7, 40])
def test_any_number_of_threads_gives_the_same_bits(backend, threads):
    shared = NativeBackend(backend._executable, threads)
    for seed in range(20):
        assert np.array_equal(shared(x := noise(*SIDES, seed=seed)), backend.alone()(x))


def test_callers_on_several_threads_get_their_own_results(backend):
    batches = [noise(*SIDES, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(backend, batches)), list(map(backend, batches)))


def test_a_helper_that_never_comes_is_not_waited_for(backend):
    beside((free := threading.Event()).wait)
    try:
        assert np.array_equal(backend(x := noise(*SIDES)), backend.alone()(x))
    finally:
        free.set()


def test_an_interrupted_caller_lets_its_helper_go(backend, monkeypatch):
    run, done = backend._run, threading.Event()

    def interrupted(operands, state, steps, thread):
        if thread == 0:
            raise KeyboardInterrupt
        run(operands, state, steps, thread)
        done.set()

    monkeypatch.setattr(backend, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        backend(noise(*SIDES))
    assert done.wait(30)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_go_on(backend):
    expected = backend(x := noise(*SIDES))
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(backend(x), expected, 0))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_a_batch_in_another_layout_or_type_gives_the_same_maps(backend):
    x = noise(*SIDES)
    assert np.array_equal(backend(np.asfortranarray(x, np.float64)), backend(x))
    with pytest.raises(edgesod.InputError, match="shape"):
        backend(x[..., 1:])


def test_code_that_is_wrong_or_slower_is_not_kept(plain, backend, monkeypatch):
    code, preprocessing = backend._executable, Preprocessing(*SIDES[2:])
    monkeypatch.setattr(trial, "compile_graph", lambda graph, cpu: code)
    assert trial.try_machine_code(plain.judged, lambda x: [backend(x) for _ in range(9)], preprocessing) is code
    assert "slower" in trial.try_machine_code(plain.judged, lambda x: x, preprocessing)
    monkeypatch.setattr(trial, "NativeBackend", Spoiled)
    assert "differ" in trial.try_machine_code(plain.judged, backend, preprocessing)


def test_code_may_differ_as_much_as_faint_noise_moves_an_unstable_network(monkeypatch):
    def unstable(op, x):
        return GRID.restore(op, GRID.quantize(op, op("Sin", op("Mul", x, np.float32(1e4)))))

    monkeypatch.setattr(trial, "NativeBackend", Spoiled)
    monkeypatch.setattr(trial, "SLOWER", np.inf)
    graph, preprocessing = graph_of(unstable, SIDES), Preprocessing(*SIDES[2:])
    assert not isinstance(trial.try_machine_code(graph, abs, preprocessing), str)
    monkeypatch.setattr(trial, "JITTER", 0.0)
    assert "differ" in trial.try_machine_code(graph, abs, preprocessing)


class Spoiled(NativeBackend):
    def __call__(self, batch):
        return super().__call__(batch) + 0.004


def test_a_network_that_cannot_be_compiled_runs_on_onnx_runtime_and_says_why(tmp_path, monkeypatch):
    def refuse(graph, cpu):
        raise UnsupportedError("the operator Loop")

    monkeypatch.setattr(trial, "compile_graph", refuse)
    net = Function(lambda x: x.prod(1, keepdim=True))
    bundle = edgesod.export(net, "fp32", input_size=32, target="cpu", out=tmp_path)
    assert bundle.manifest["targets"]["cpu"]["route"].endswith("no machine code for the operator Loop")
    assert isinstance((predictor := edgesod.load(bundle)).backend, OnnxBackend)
    assert np.ptp(predictor.predict(Scene(0).read()[0])) > 0.1

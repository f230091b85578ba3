"""Cutting the CPU's graph into steps, and running two parts at once."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest
import torch
from helpers import Function, assert_close, compiled, lowered, noise, op_types
from torch import nn
from torch.nn import functional as F

import edgesod
from edgesod.bundle import CPU_STEPS
from edgesod.compiler import schedule as scheduling
from edgesod.compiler.schedule import Step, Task, schedule
from edgesod.compiler.split import split
from edgesod.data.generated import Scene
from edgesod.graph import serialise
from edgesod.models.layers import dynamic_conv, resize
from edgesod.runtime import stepped
from edgesod.runtime.stepped import SteppedBackend, pack_steps
from edgesod.steps import side_by_side


def tasks(*needs, shared=900, half=None):
    return [Task(own, 1000, shared, half) for own in needs]


DIAMOND = (), (0,), (1,), (0,), (3,), (2, 4)


def test_branches_run_side_by_side_between_the_steps_that_they_share():
    first, fork, last = schedule(tasks(*DIAMOND))
    assert (first, last) == (Step("shared", [[0]]), Step("shared", [[5]]))
    assert (fork.kind, sorted(fork.parts)) == ("branches", [[1, 2], [3, 4]])


@pytest.mark.parametrize(("slower", "kept"), [((1, 2), False), ((1, 3), True)])
def test_branches_must_balance_on_another_cpu_too(slower, kept):
    here = tasks(*DIAMOND)
    there = [Task(one.needs, 6000, 3200) if place in slower else one for place, one in enumerate(here)]
    assert schedule(here)
    assert bool(schedule(here, there)) == kept


def test_a_chain_is_halved_where_it_can_be():
    chain = [*tasks((), (0,), (1,), half=500), *tasks((2,))]
    assert schedule(chain) == [Step("halves", [[0, 1, 2]]), Step("shared", [[3]])]


@pytest.mark.parametrize("graph", [tasks((), (0,), (1,), (2,)), tasks(*DIAMOND, shared=520, half=500)])
def test_a_chain_and_work_that_threads_share_well_stay_whole(graph):
    assert schedule(graph) == []


@pytest.mark.parametrize("seed", range(5))
def test_every_task_runs_once_and_after_what_it_needs(seed):
    rng, graph = np.random.default_rng(seed), []
    for place in range(60):
        needs = {int(rng.integers(max(place - 9, 0), place)) for _ in range(min(place, rng.integers(1, 3)))}
        graph.append(Task(tuple(needs), time := rng.uniform(50, 900), time, time / 2 if rng.random() < 0.5 else None))
    done = []
    for step in schedule(graph):
        for part in step.parts:
            assert part
            assert all(set(graph[place].needs) <= {*done, *part[:index]} for index, place in enumerate(part))
        done += [place for part in step.parts for place in part]
    assert sorted(done) == list(range(60))


@pytest.fixture
def _even_for_tiny_networks(monkeypatch):
    for name, value in {"PER_PART": 5, "PER_FORK": 15, "MIN_SAVING": -1}.items():
        monkeypatch.setattr(scheduling, name, value)
    monkeypatch.setattr("edgesod.compiler.costs.SHARED", 1)


def block():
    return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 16, 3, padding=1))


def branching(middle=torch.tanh):
    return Function(lambda x, a, b, c, d: d(b(y := a(x)) * middle(c(y))), **{key: block() for key in "abcd"})


def in_steps(net, x, precision):
    whole = lowered(compiled(net, x), "cpu", precision, [x])
    steps = split(whole.judged)
    for part in (part for step in steps for part in step):
        onnx.checker.check_model(serialise(part), full_check=True)
    backend = SteppedBackend(pack_steps([list(map(serialise, step)) for step in steps]), 2)
    assert_close(backend(x), whole.backend()(x), 1e-5)
    return steps, backend


@pytest.mark.usefixtures("_even_for_tiny_networks")
@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_branches_give_the_whole_graphs_result(precision):
    steps, _ = in_steps(branching(), noise(3, 16, 32, 36), precision)
    assert [len(step) for step in steps] == [1, 2, 1]
    assert sum(op_types(part).count("Conv") for step in steps for part in step) == 8


@pytest.mark.usefixtures("_even_for_tiny_networks")
@pytest.mark.parametrize("batch", [2, 6])
@pytest.mark.parametrize(
    ("middle", "apart"),
    [
        (lambda x: x * x.mean((2, 3), keepdim=True).sigmoid() + x.amax(1, keepdim=True), True),
        (lambda x: dynamic_conv(x, x[:, :, :3, :3].tanh()), True),
        (lambda x: torch.fft.irfft2(torch.fft.rfft2(x).abs() + 0j), True),
        (lambda x: ((y := x.flatten(2)) @ y.mT).softmax(-1).matmul(y).view_as(x), True),
        (lambda x: resize(F.avg_pool2d(x, 3), x.shape[2:]) + torch.cat(x.chunk(2, 1)[::-1], 1), True),
        (lambda x: x - x.mean(0), False),
        (lambda x: x.softmax(0), False),
        (lambda x: x.flip(0), False),
        (lambda x: x.roll(1, 0), False),
        (lambda x: x.transpose(0, 1).reshape(x.shape), False),
    ],
)
def test_a_batch_is_halved_unless_its_images_meet(middle, apart, batch):
    net = Function(lambda x, a, b: b(middle(a(x))), a=block(), b=block())
    steps, _ = in_steps(net, noise(batch, 16, 32, 36), "int8")
    assert (len(steps) == 2 and "Conv" not in op_types(steps[1][0])) == apart


@pytest.fixture
def backend(_even_for_tiny_networks):
    return in_steps(branching(), noise(1, 16, 32, 36), "int8")[1]


def test_callers_on_several_threads_get_their_own_results(backend):
    batches = [noise(1, 16, 32, 36, seed=seed) for seed in range(24)]
    with ThreadPoolExecutor(4) as pool:
        assert np.array_equal(list(pool.map(backend, batches)), list(map(backend, batches)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_can_go_on(backend):
    expected = backend(x := noise(1, 16, 32, 36))
    child = multiprocessing.get_context("fork").Process(target=lambda: assert_close(backend(x), expected, 0))
    child.start()
    child.join(30)
    child.kill()
    assert child.exitcode == 0


def test_an_error_on_the_helper_reaches_the_caller():
    began = threading.Event()

    def fail(values):
        began.set()
        raise MemoryError

    with pytest.raises(MemoryError):
        stepped._side_by_side(lambda values: {"began": began.wait()}, fail, {})


@pytest.mark.usefixtures("_even_for_tiny_networks")
@pytest.mark.parametrize("sound", [True, False])
def test_a_bundle_holds_steps_only_if_they_give_its_maps(sound, tmp_path, monkeypatch):
    if not sound:
        monkeypatch.setattr(side_by_side, "SteppedBackend", lambda content, threads: lambda batch: batch[:, :1])
    net = nn.Sequential(nn.Conv2d(3, 16, 1), branching(), nn.Conv2d(16, 1, 1))
    bundle = edgesod.export(net, "fp32", input_size=64, target="cpu", out=tmp_path)
    alone, both = (edgesod.load(bundle, threads) for threads in (1, 2))
    assert (CPU_STEPS in bundle.manifest["files"]) == isinstance(both.backend, SteppedBackend) == sound
    assert_close(both.predict(rgb := Scene(0).read()[0]), alone.predict(rgb), 1e-5)

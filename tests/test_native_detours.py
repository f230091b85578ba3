"""Operators without a kernel run on ONNX Runtime, between the kernels of the rest."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, lowered, native, needs_machine_code, noise
from native_graphs import GRID, check, f32, graph_of, integer_layer
from other_cpus import CPUS
from torch import nn
from torch.nn import functional as F

import edgesod
from edgesod.data.generated import Scene
from edgesod.graph import ints, serialise, typed
from edgesod.native.compile import compile_graph
from edgesod.native.expressions import UnsupportedError
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.onnx_backend import OnnxBackend

pytestmark = needs_machine_code
SIDES = (2, 4, 6, 8)


def detours(model):
    return [one["operators"] for one in compile_graph(model, CPUS["AVX2"]).detours]


def as_float(op, x):
    return op("Cast", x, to=ir.DataType.FLOAT)


def product(op, x):
    return op("ReduceProd", x, ints(1))


def indices_for_later(op, x):
    largest, places = op.node("TopK", [x, ints(3)], {}, outputs=2).outputs
    return op("ScatterElements", x, places, op("Exp", largest), axis=3)


def truth_both_ways(op, x):
    odd = op("Xor", op("Less", x, f32(0)), op("Less", op("Abs", x), f32(1)))
    return op("Where", odd, x, f32(7))


def chosen_by_a_mask(op, x):
    """The number of places depends on the image."""
    places = op("Transpose", op("NonZero", op("Less", x, f32(0))))
    return op("Exp", typed(op("ScatterND", x, places, op("Neg", op("GatherND", x, places))), SIDES))


GRAPHS = {
    "alone": (product, [["ReduceProd"]]),
    "neighbours": (lambda op, x: op("Tan", product(op, x)), [["ReduceProd", "Tan"]]),
    "side by side": (lambda op, x: op("Add", product(op, x), op("Sinh", x)), [["ReduceProd"], ["Sinh"]]),
    "through integers": (lambda op, x: as_float(op, op("ArgMax", x, axis=1)), [["ArgMax", "Cast"]]),
    "a number": (lambda op, x: op("Mul", x, op("Sinh", op("ReduceMean", x, keepdims=0))), [["Sinh"]]),
    "a setting without a kernel": (lambda op, x: op("Resize", x, None, f32([1, 2, 1, 1]), mode="linear"), [["Resize"]]),
    "indices for later": (indices_for_later, [["TopK"], ["ScatterElements"]]),
    "truth both ways": (truth_both_ways, [["Xor"]]),
    "a mask": (chosen_by_a_mask, [["NonZero", "Transpose", "GatherND", "Neg", "ScatterND"]]),
}


@pytest.mark.parametrize("case", GRAPHS)
def test_only_what_has_no_kernel_leaves_the_machine_code(case):
    function, expected = GRAPHS[case]
    assert detours(graph_of(function, SIDES)) == expected
    check(function, *SIDES, detours=True)


def test_a_layer_whose_products_would_overflow_gets_no_kernel():
    def function(op, x):
        return integer_layer(op, GRID.restore(op, GRID.quantize(op, x)), np.full((4, 4, 1, 1), 99))

    assert detours(graph_of(function, SIDES)) == [["Conv"]]


def test_a_shape_that_varies_cannot_pass_between_detours():
    def function(op, x):
        places = op("Transpose", op("NonZero", x))
        first = op("Exp", typed(op("ScatterND", x, places, op("GatherND", x, places)), SIDES))
        return typed(op("ScatterND", x, places, op("GatherND", first, places)), SIDES)

    with pytest.raises(UnsupportedError, match="not fixed"):
        detours(graph_of(function, SIDES))


def test_callers_on_several_threads_get_their_own_results():
    model, batches = graph_of(indices_for_later, SIDES), [noise(*SIDES, seed=seed) for seed in range(40)]
    expected = np.array(list(map(OnnxBackend(serialise(model)), batches)))
    for backend in (wide := native(model, detours=True), wide.alone()):
        with ThreadPoolExecutor(4) as pool:
            assert_close(np.array(list(pool.map(backend, batches))), expected, 1e-4)


def sparse(x):
    return x * (x >= x.topk(3, 1).values[:, -1:])


def unpooled(x):
    small, places = F.max_pool2d(x, 2, return_indices=True)
    return F.max_unpool2d(small.tanh(), places, 2)


def in_patches(x):
    return F.fold(F.unfold(x, 3, padding=1).softmax(1), x.shape[2:], 3, padding=1)


def as_a_volume(x):
    return F.conv3d(x[:, None], torch.linspace(-1, 1, 27).view(1, 1, 3, 3, 3), padding=1)[:, 0]


def test_what_researchers_write_matches_pytorch():
    def forward(x, first, last):
        x = first(x)
        return last(sparse(x) + unpooled(x) + in_patches(x) + as_a_volume(x) + x.gather(1, x.argmax(1, keepdim=True)))

    net, x = Function(forward, first=nn.Conv2d(4, 8, 3, padding=1), last=nn.Conv2d(8, 2, 3)), noise(*SIDES)
    graph = lowered(compiled(net, x), "cpu", plain=True).judged
    assert {"TopK", "Col2Im", "MaxPool", "ArgMax"} <= {op for one in detours(graph) for op in one}
    assert_close(native(graph, detours=True)(x), eager(net, x), 1e-4)


def test_an_export_names_the_detours_and_its_bundle_runs_them(tmp_path, monkeypatch):
    monkeypatch.setattr("edgesod.native.trial.SLOWER", np.inf)
    net, rgb = Function(lambda x: x.prod(1, keepdim=True)), Scene(0).read()[0][:32, :32]
    options = {"input_size": 32, "mean": [0], "std": [1], "probabilities": True, "target": "cpu"}
    bundle = edgesod.export(net, "fp32", out=tmp_path, **options)
    assert bundle.manifest["targets"]["cpu"]["route"] == "machine code, with ONNX Runtime for some nodes (ReduceProd)"
    predictor = edgesod.load(bundle)
    assert isinstance(predictor.backend, NativeBackend)
    assert_close(predictor.predict(rgb), (rgb / 255).prod(2), 1e-5)

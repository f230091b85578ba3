"""The forms that the CPU's graph gives to operators: each fires, is right, and leaves a near miss alone."""

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, fused, lowered, noise, op_types
from torch import nn
from torch.nn import functional as F

from edgesod.graph import constant, shape
from edgesod.models.layers import resize
from edgesod.quantize import cpu_regions

X = noise(2, 16, 33, 40)


@pytest.fixture(autouse=True)
def _even_where_it_is_slower(monkeypatch):
    monkeypatch.setattr(cpu_regions, "MACS_PER_CONVERSION", 0)
    torch.manual_seed(0)


def in_float(net, x=X):
    result, expected = lowered(compiled(net, x), "cpu"), eager(net, x)
    assert_close(result.backend()(x), expected, 2e-5 * max(1, np.abs(expected).max()))
    return result.judged


def in_int8(function, x=X, **layers):
    """`function` of an integer map. Returns the graph, and its largest error in steps of the result's range."""
    copy = nn.Conv2d(16, 16, 1, bias=False)
    nn.init.dirac_(copy.weight)
    net = Function(lambda x, copy, **layers: function(copy(x), **layers).neg(), copy=copy, **layers)
    result, expected = lowered(compiled(net, x), "cpu", "int8", [x], "minmax"), eager(net, x)
    return result.judged, np.abs(result.backend()(x) - expected).max() / (np.ptp(expected) / 255)


def kernels(model):
    return [shape(value) for value in model.graph.initializers.values() if constant(value).ndim == 4]


@pytest.mark.parametrize(
    ("function", "operator", "goes"),
    [
        (lambda x: resize(x, (66, 80)), "Resize", True),
        (lambda x: resize(x, (50, 97), align_corners=True), "Resize", True),
        (lambda x: resize(x.reshape(2, 1, 132, 160), (288, 170)), "Resize", True),
        (lambda x: resize(x.reshape(2, 1, 132, 160), (288, 336)), "Resize", True),
        (lambda x: resize(x.reshape(1, 2, 132, 160), (135, 320), align_corners=True), "Resize", True),
        (lambda x: resize(x, (20, 80)), "Resize", False),
        (lambda x: x.mean(1), "ReduceMean", True),
        (lambda x: x[:, :8].mean(1, keepdim=True), "ReduceMean", False),
        (lambda x: x.mean((1, 2)), "ReduceMean", False),
        (lambda x: F.interpolate(x, scale_factor=1.5, mode="bilinear"), "Resize", False),
        (lambda x: F.interpolate(x, scale_factor=2, mode="bicubic"), "Resize", True),
        (lambda x: F.interpolate(x, scale_factor=0.7, mode="bicubic"), "Resize", True),
        (
            lambda x: F.interpolate(x.reshape(2, 1, 132, 160), (16, 32), mode="bicubic", align_corners=True),
            "Resize",
            True,
        ),
        (lambda x: x.flip(2, 3), "Slice", True),
        (lambda x: x.flip(2), "Slice", False),
        (lambda x: F.normalize(x.flatten(2), dim=-1), "ReduceL2", True),
        (lambda x: F.normalize(x[:, :2, :9], dim=1), "ReduceL2", False),
        (lambda x: F.avg_pool2d(x, 3, 1, 1), "AveragePool", True),
        (lambda x: F.avg_pool2d(x, 3, 1, 1, count_include_pad=False), "AveragePool", False),
    ],
)
def test_float_operators_become_products(function, operator, goes):
    assert (operator not in op_types(in_float(Function(function)))) == goes


@pytest.mark.parametrize(("channels", "axis", "steps"), [(128, 1, 3), (24, -3, 2), (20, 1, 1), (24, 2, 1)])
def test_a_maximum_over_channels_reads_eight_planes_at_a_time(channels, axis, steps):
    model = in_float(Function(lambda x: x.amax(axis, keepdim=True)), noise(2, channels, 33, 40))
    assert op_types(model).count("ReduceMax") == steps


@pytest.mark.parametrize(("sides", "goes"), [((16,), True), ((40,), False), ((40, 16), False)])
def test_a_narrow_layer_normalisation_becomes_products(sides, goes):
    norm = nn.LayerNorm(sides)
    norm.weight.data.normal_(), norm.bias.data.normal_()
    net = Function(lambda x, norm: norm(x.permute(0, 2, 3, 1) if sides[-1] == 16 else x), norm=norm)
    assert ("LayerNormalization" not in op_types(in_float(net, X + 3))) == goes


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (nn.Conv2d(2, 1, 3, padding=1), [(8, 2, 3, 10)]),
        (nn.Conv2d(2, 1, 3, padding=2, dilation=2), [(1, 2, 3, 3)]),
        (nn.Conv2d(1, 1, 1), []),
    ],
)
def test_a_float_layer_with_one_output_computes_several_pixels(layer, expected):
    assert kernels(in_float(layer, X[:, : layer.in_channels].copy())) == expected


@pytest.mark.parametrize(("axis", "divided"), [(-1, (2, 16, 16)), (-2, (2, 16, 1320))])
def test_rows_are_normalised_after_their_product(axis, divided):
    net = Function(lambda x: F.normalize(x.flatten(2), dim=axis) @ F.normalize(x.flatten(2).sin(), dim=axis).mT)
    assert {shape(node.outputs[0]) for node in in_float(net).graph if node.op_type == "Div"} == {divided}


@pytest.mark.parametrize(
    ("function", "transposes"),
    [
        (lambda x: x.flatten(2)[:, None].transpose(1, 2).reshape(x.shape), 0),
        (lambda x: x.reshape(2, 1, 40, -1).transpose(1, 2).reshape(2, 33, 40, 16).permute(0, 3, 1, 2), 1),
        (lambda x: x.flatten(2).mT.reshape(x.shape).mT, 2),
    ],
)
def test_moves_that_add_up_to_less_are_shortened(function, transposes):
    assert op_types(in_float(Function(lambda x: function(x.sin()).cos()))).count("Transpose") == transposes


@pytest.mark.parametrize(
    ("function", "slow"),
    [
        (lambda x: resize(x, (66, 80)), None),
        (lambda x: resize(x[:, :, :5, :7], (10, 14)), None),
        (lambda x: resize(x, (99, 320)), None),
        (lambda x: resize(torch.cat([x, x, x], 1), (99, 80)), None),
        (lambda x: resize(x, (66, 80), align_corners=True), "Resize"),
        (lambda x: resize(x, (66, 90)), "Resize"),
        (lambda x: F.avg_pool2d(x, 2), None),
        (lambda x: F.avg_pool2d(x, 3, 1, 1), "QLinearAveragePool"),
        (lambda x: F.pixel_shuffle(x, 2), "DepthToSpace"),
        (lambda x: x.mean(1, keepdim=True), None),
        (lambda x: x.amax(1, keepdim=True), None),
        (lambda x: x * x[:, :1].sigmoid(), None),
        (lambda x: x * x.amax((2, 3), keepdim=True).sigmoid(), None),
        (lambda x: torch.sub(*x.chunk(2, 1)), None),
        (lambda x: x.flatten(2).mT.sin(), None),
    ],
)
def test_integer_forms_and_their_near_misses_are_right_to_a_few_steps(function, slow):
    model, steps = in_int8(function, X.clip(-1.5, 1.5))
    assert steps <= 2.5
    assert {"Resize", "QLinearAveragePool", "DepthToSpace", "ReduceMean", "Conv"} & set(fused(model)) == {slow} - {None}


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (nn.Conv2d(16, 16, 3, padding=1), (32, 16, 3, 4)),
        (nn.Conv2d(16, 1, 1), (8, 16, 1, 8)),
        (nn.Conv2d(16, 4, (3, 5), (2, 1), (3, 2)), (4, 16, 3, 5)),
        (nn.Conv2d(16, 4, (3, 5), 1, (3, 2)), (16, 16, 3, 8)),
        (nn.Conv2d(16, 16, 3, padding=2, dilation=2), (16, 16, 3, 3)),
        (nn.Conv2d(16, 32, 3, padding=1), (32, 16, 3, 3)),
    ],
)
def test_an_integer_layer_with_few_outputs_computes_several_pixels(layer, kernel):
    model, steps = in_int8(lambda x, layer: layer(x), layer=layer)
    assert steps <= 3
    assert kernel in kernels(model)


@pytest.mark.parametrize(
    ("layer", "width", "kernel"),
    [
        (nn.Conv2d(3, 32, 3, 2, 1), 72, (64, 12, 3, 2)),
        (nn.Conv2d(3, 32, 7, 2, 3), 72, (64, 12, 7, 3)),
        (nn.Conv2d(3, 32, 4, (1, 4)), 72, (32, 12, 4, 1)),
        (nn.Conv2d(3, 32, 3, 2, 1), 70, (32, 4, 3, 3)),
        (nn.Conv2d(3, 32, 3, 2), 72, (32, 4, 3, 3)),
        (nn.Conv2d(3, 32, 3, 1, 1), 72, (32, 4, 3, 3)),
    ],
)
def test_a_strided_first_layer_reads_four_columns_at_once(layer, width, kernel):
    x = noise(2, 3, 71, width).clip(-2, 2)
    result, expected = lowered(compiled(layer, x), "cpu", "int8", [x], "minmax"), eager(layer, x)
    assert_close(result.backend()(x), expected, 2 * np.ptp(expected) / 255)
    assert kernels(result.judged) == [kernel]
    (integers,) = (array for value in result.judged.graph.initializers.values() if (array := constant(value)).ndim == 4)
    assert np.abs(integers[:, ::2].astype(int) + integers[:, 1::2]).max() <= 128


@pytest.mark.parametrize(
    ("parts", "kernel"),
    [
        (lambda x: [x.relu(), 0.1 * x, x[:, :1].sigmoid()], (32, 16, 3, 1)),
        (lambda x: [x.relu(), 0.1 * x, x[:, :3].sigmoid()], (32, 36, 1, 1)),
    ],
)
def test_a_pointwise_layer_reads_each_part_of_a_join_on_its_own_grid(parts, kernel):
    layer = nn.Conv2d(sum(part.shape[1] for part in parts(torch.from_numpy(X))), 32, 1)
    model, steps = in_int8(lambda x, layer: layer(torch.cat(parts(x), 1)), layer=layer)
    assert steps <= 3
    assert kernel in kernels(model)
    assert "QLinearConcat" not in fused(model)


@pytest.mark.parametrize("activation", [F.relu, lambda x: x.clamp(0, 0.5)])
def test_an_activation_on_its_signed_neighbours_grid_stays_integer(activation):
    layers = {"first": nn.Conv2d(16, 16, 1), "last": nn.Conv2d(32, 16, 3, padding=1)}
    model, steps = in_int8(lambda x, first, last: last(torch.cat([activation(first(x)), x], 1)), **layers)
    assert steps <= 3
    assert not {"Conv", "FusedConv"} & set(fused(model))


class RandomMaps(nn.Module):
    """Random steps, each on the last map and perhaps on an earlier one."""

    STEPS = (
        lambda x, y: x + y[:, :1],
        lambda x, y: x * y.mean(1, keepdim=True).sigmoid(),
        lambda x, y: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x, y: torch.cat([x, y], 1),
        lambda x, y: torch.cat([y[:, :1].tanh(), x, x.relu()], 1),
        lambda x, y: torch.cat([x, y.chunk(2, 1)[1].clamp(0, 0.5)], 1),
        lambda x, y: resize(F.avg_pool2d(x, 2), x.shape[2:]),
        lambda x, y: resize(F.max_pool2d(x, 4), x.shape[2:]),
    )

    def __init__(self, rng, x):
        super().__init__()
        self.plan, self.layers = [], nn.ModuleList()
        for index in range(10):
            self.plan.append((rng.integers(len(self.STEPS)), rng.integers(index + 1)))
            self.layers.append(nn.Identity())
            side, outputs = int(rng.choice([1, 1, 3])), int(rng.choice([4, 16, 16, 24]))
            layer = nn.Conv2d(self(x).shape[1], outputs, side, padding=side // 2)
            nn.init.kaiming_normal_(layer.weight)
            self.layers[-1] = nn.Sequential(layer, nn.ReLU() if rng.random() < 0.6 else nn.Identity())

    def forward(self, x):
        maps = [x]
        for (step, earlier), layer in zip(self.plan, self.layers, strict=True):
            maps.append(layer(self.STEPS[step](maps[-1], maps[earlier])))
        return maps[-1].neg()


@pytest.mark.parametrize("seed", range(4))
def test_random_networks_stay_close_in_int8(seed):
    rng = np.random.default_rng(seed)
    x = noise(1 + seed % 2, 16, *rng.choice([13, 32, 36, 43], 2), seed=seed)
    net = RandomMaps(rng, torch.from_numpy(x))
    model, expected = compiled(net, x), eager(net, x)
    for target in ("cpu", "jetson"):
        error = lowered(model, target, "int8", [x]).backend()(x) - expected
        assert 0 < np.sqrt(np.mean(error**2)) < 0.08 * np.sqrt(np.mean(expected**2))

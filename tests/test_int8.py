import tracemalloc

import numpy as np
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, fused, lint_tensorrt, lowered, noise, op_types
from torch import nn
from torch.nn import functional as F

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import constant
from edgesod.models.layers import chain, conv_bn, resize
from edgesod.quantize import cpu_regions, stretch, tensorrt_qdq, uneven
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.ranges import METHODS, choose_range
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import round_convolution
from edgesod.quantize.statistics import Statistics
from edgesod.steps import options

X = noise(2, 3, 32, 40)


@pytest.fixture(autouse=True)
def _even_where_it_is_slower(monkeypatch):
    """These networks are too small to gain time in INT8."""
    monkeypatch.setattr(cpu_regions, "MACS_PER_CONVERSION", 0)


class Blocks(nn.Module):
    """One of everything that has an integer form, a layer with a dead channel, and an FFT."""

    def __init__(self):
        super().__init__()
        self.stem, self.body, self.depthwise = (
            conv_bn(3, 16, 3),
            conv_bn(16, 16, 3, None),
            nn.Conv2d(16, 16, 3, 1, 1, groups=16),
        )
        self.linear, self.head = nn.Linear(32, 16), nn.Conv2d(16, 1, 1)
        self.body[0].weight.data[3] = 0
        self.body[1].bias.data[3] = 0.5

    def forward(self, x):
        x = self.stem(x)
        x = F.relu(x + self.body(x))
        coarse = self.depthwise(F.avg_pool2d(x, 2))
        coarse = coarse * (coarse.mean((2, 3), keepdim=True) + coarse.amax((2, 3), keepdim=True)).sigmoid()
        coarse = coarse * torch.fft.fft2(coarse.mean(1, keepdim=True), norm="ortho").real.sigmoid()
        joined = torch.cat([x, resize(coarse, x.shape[2:])], 1)
        return self.head(self.linear(joined.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)).neg()


@pytest.fixture(scope="module")
def blocks():
    torch.manual_seed(0)
    return (net := Blocks()), compiled(net, X)


@pytest.mark.parametrize("target", options.TARGETS)
def test_int8_stays_close_to_float(blocks, target):
    net, model = blocks
    expected = eager(net, X)
    error = lowered(model, target, "int8", [X]).backend()(X) - expected
    assert 0 < error.std() < 0.05 * expected.std()
    assert abs(error.mean()) < 0.02 * expected.std()


def test_the_jetson_graphs_obey_tensorrts_rules(blocks):
    for graph in lowered(blocks[1], "jetson", "int8", [X]).graphs.values():
        integer = lint_tensorrt(graph)
        assert len(integer) == 5
        assert [user.op_type for user in integer[0].outputs[0].consumers()] == ["Relu"]
        (residual,) = integer[1].outputs[0].consumers()
        assert sorted(value.producer().op_type for value in residual.inputs) == ["Conv", "DequantizeLinear"]
        assert {layer.outputs[0].dtype.name for layer in integer} == {"FLOAT16"}
    assert {"FFT", "SpectralFilter"} & set(
        op_types(graph)
    )  # the plugin graph took its scales from a run that had no plugin


def test_the_lint_refuses_the_cpu_graph(blocks):
    with pytest.raises(AssertionError):
        lint_tensorrt(lowered(blocks[1], "cpu", "int8", [X]).judged)


def test_onnx_runtime_fuses_the_cpu_graph(blocks):
    kinds = fused(lowered(blocks[1], "cpu", "int8", [X]).judged)
    assert not {"Conv", "FusedConv", "Gemm", "Resize", "AveragePool", "QLinearAveragePool", "ReduceMean"} & set(kinds)
    assert kinds.count("QLinearConv") == 4 + 4  # the layers, then pooling, the channel mean, and resizing per axis
    assert {"QLinearAdd", "QLinearMul", "QLinearConcat", "QGemm"} <= set(kinds)


def test_a_relu_before_an_unpadded_layer_uses_all_of_tensorrts_levels():
    def error(padding):
        first, second = nn.Conv2d(16, 16, 1), nn.Conv2d(16, 16, 3, padding=padding, groups=16)
        nn.init.dirac_(first.weight), nn.init.dirac_(second.weight, 16)
        first.bias.data.uniform_(-0.5, 0.5)
        net, x = nn.Sequential(first, nn.ReLU(), second), noise(1, 16, 24, 24)
        result = lowered(compiled(net, x), "jetson", "int8", [x], "minmax", ["0/Conv_0"])
        assert len(lint_tensorrt(result.judged)) == 1
        return np.abs(result.backend()(x) - eager(net, x)).mean(), "Relu" in op_types(result.judged)

    (unpadded, relu_left), (padded, relu_kept) = error(0), error(1)
    assert (relu_left, relu_kept) == (False, True)
    assert unpadded < 0.7 * padded


def _rectifier(gains, offsets, reader):
    """Each channel of the input times its gain plus its offset, in float; then a ReLU, and the reader in INT8."""
    first = nn.Conv2d(16, 16, 1)
    first.weight.data, first.bias.data = torch.diag(gains)[..., None, None], offsets
    net, x = nn.Sequential(first, nn.ReLU(), reader), noise(1, 16, 24, 24)
    model = compiled(net, x)
    return lambda target: (
        result := lowered(model, target, "int8", [x], "minmax", ["0/Conv_0"]),
        np.abs(result.backend()(x) - eager(net, x)),
    )


@pytest.mark.parametrize("geometry", [{"padding": 1}, {"padding": 1, "stride": 2}, {"padding": 2, "dilation": 2}])
def test_a_silent_channel_gives_a_padded_layer_all_of_tensorrts_levels_up_to_its_border(geometry, monkeypatch):
    torch.manual_seed(0)
    reader = nn.Conv2d(16, 16, 3, **geometry)
    reader.weight.data -= 0.7 * reader.weight.data.mean(1, keepdim=True)
    run = _rectifier(1 - torch.eye(16)[5], torch.zeros(16), reader)
    result, errors = run("jetson")
    assert len(lint_tensorrt(result.judged)) == 1
    assert "Relu" not in op_types(result.judged)
    monkeypatch.setattr(tensorrt_qdq, "_spare_channel", lambda *_: None)
    plain = run("jetson")[1]
    assert errors[..., 0, :].mean() < plain.mean()
    assert errors.mean() < 0.9 * plain.mean()


@pytest.mark.parametrize(
    ("gain", "offset", "centred"),
    [(0, 0.05, 1), (4, -8, 1), (0, 0, -4)],
    ids=["low but always on", "rare but high", "weights that add up too far"],
)
def test_no_channel_is_spared_where_that_would_cost_more_than_it_saves(gain, offset, centred):
    torch.manual_seed(0)
    gains, offsets = torch.ones(16), torch.zeros(16)
    gains[5], offsets[5] = gain, offset
    reader = nn.Conv2d(16, 16, 3, padding=1)
    reader.weight.data -= centred * reader.weight.data.mean(1, keepdim=True)
    result, _ = _rectifier(gains, offsets, reader)("jetson")
    assert "Relu" in op_types(result.judged)


@pytest.mark.parametrize("target", options.TARGETS)
@pytest.mark.parametrize("groups", [1, 16])
def test_channels_that_calibration_finds_narrow_get_more_levels(target, groups, monkeypatch):
    torch.manual_seed(0)
    gains, reader = torch.tensor([1] + [1 / 16] * 15), nn.Conv2d(16, 16, 3, padding=1, groups=groups)
    if groups == 1:
        reader.weight.data[:, 0] /= 16
    else:
        reader.weight.data[0] /= 16
    run = _rectifier(gains, torch.zeros(16), reader)
    stretched = run(target)[1].mean()
    monkeypatch.setattr(stretch, "MAX_ROOM", 1)
    assert stretched < 0.7 * run(target)[1].mean()


def test_the_rounding_errors_of_a_kernels_taps_cancel():
    kernel = noise(8, 4, 5, 5).astype(np.float64)
    conv, scales = round_convolution(Convolution(None, kernel, np.zeros(8)), None, 1e-9, np.float32)
    errors = conv.kernel - kernel / scales[:, None, None, None]
    assert np.array_equal(conv.kernel, np.rint(conv.kernel))
    assert np.abs(errors).max() < 1
    assert np.abs(errors.sum((2, 3))).max() <= 0.5


def test_dense_weights_cannot_saturate_a_cpu_without_vnni():
    layer, x = nn.Conv2d(32, 16, 3, bias=False), np.ones((1, 32, 4, 4), np.float32)
    nn.init.normal_(layer.weight, std=0.01)
    layer.weight.data[0] = 0.01
    result = lowered(compiled(layer, x), "cpu", "int8", [x])
    (kernel,) = (
        constant(v) for v in result.judged.graph.initializers.values() if v.dtype.name == "INT8" and len(v.shape) == 4
    )
    in_order = np.moveaxis(kernel, 1, -1).reshape(16, -1).astype(int)
    assert np.abs(in_order[:, 1:] + in_order[:, :-1]).max() * 255 < 2**15
    assert np.abs(in_order).max() > 90
    assert_close(result.backend()(x), eager(layer, x), 0.02)


def test_a_layer_that_int8_would_slow_stays_in_float_on_onnx_runtime_alone(monkeypatch):
    monkeypatch.undo()
    layers = {"thin": nn.Conv2d(32, 32, 3, groups=32), "wide": nn.Conv2d(32, 32, 3)}
    model = compiled(Function(lambda x, thin, wide: wide(thin(x).sin()).neg(), **layers), x := noise(1, 32, 20, 20))
    cpu, jetson = (lowered(model, target, "int8", [x]) for target in options.TARGETS)
    assert (cpu.facts["slower_layers"], cpu.facts["float_layers"]) == (["layers.thin/Conv_0"], [])
    assert (op_types(cpu.judged).count("QuantizeLinear"), len(lint_tensorrt(jetson.judged))) == (2, 2)
    assert lowered(model, "cpu", "int8", [x], plain=True).facts["int8_layers"] == 2


GRAPHS = [("cpu", False), ("cpu", True), ("jetson", False)]


def _behind(activation, gains):
    """Channels of those widths, and a depthwise layer that evens them out. Returns each graph's result and error."""
    torch.manual_seed(0)
    first, second = nn.Conv2d(16, 16, 1, bias=False), nn.Conv2d(16, 16, 3, padding=1, groups=16)
    first.weight.data, second.weight.data = torch.diag(gains), second.weight.data / gains[:, None, None, None]
    first.weight.data = first.weight.data[..., None, None]
    net, x = nn.Sequential(first, activation, second), noise(1, 16, 24, 24)
    model, expected = compiled(net, x), eager(net, x)
    return lambda target, plain, in_float=(): (
        result := lowered(model, target, "int8", [x], "minmax", in_float, plain),
        (result.backend()(x) - expected).std() / expected.std(),
    )


@pytest.mark.parametrize(("target", "plain"), GRAPHS)
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.Hardswish()], ids=str)
def test_narrow_channels_behind_any_activation_reach_a_depthwise_layer(activation, target, plain, monkeypatch):
    run = _behind(activation, torch.tensor([16] + [0.5] * 15))
    result, error = run(target, plain)
    assert result.facts["int8_layers"] == (2 if plain or target == "jetson" else 0)
    assert target == "cpu" or len(lint_tensorrt(result.judged)) == 2
    assert run(target, plain, ["2/Conv_0"])[1] < error + 1e-6  # the first layer's result is still not rounded
    monkeypatch.setattr(uneven, "UNEVEN", np.inf)
    assert error < 0.25 * run(target, plain)[1]


@pytest.mark.parametrize("target", options.TARGETS)
def test_several_depthwise_layers_share_one_even_map(target):
    first, *others = (nn.Conv2d(16, 16, 3, groups=groups) for groups in (1, 16, 16))
    first.weight.data[0] *= 30
    net = Function(lambda x, first, a, b: a(y := F.silu(first(x))) * b(y), first=first, a=others[0], b=others[1])
    result = lowered(compiled(net, x := noise(1, 16, 24, 24)), target, "int8", [x], plain=True)
    assert sum(node.outputs[0].name.endswith(".stretched") for node in result.judged.graph) == 1
    assert (result.backend()(x) - eager(net, x)).std() < 0.1 * eager(net, x).std()


def test_even_channels_are_left_alone():
    result, error = _behind(nn.SiLU(), torch.ones(16))("jetson", False)
    assert (op_types(result.judged).count("Mul"), error < 0.05) == (1, True)


@pytest.mark.parametrize(("target", "plain"), GRAPHS)
@pytest.mark.parametrize("groups", [1, 16])
def test_a_transposed_convolution_is_rounded(groups, target, plain):
    torch.manual_seed(0)
    up = nn.ConvTranspose2d(16, 16, 4, 2, 1, groups=groups)
    net, x = nn.Sequential(up, nn.ReLU(), nn.Conv2d(16, 16, 3)), noise(2, 16, 9, 12)
    result, expected = lowered(compiled(net, x), target, "int8", [x], plain=plain), eager(net, x)
    assert result.facts["int8_mac_share"] == 1
    assert (result.backend()(x) - expected).std() < 0.05 * expected.std()


def test_a_folded_chains_border_and_a_folded_doubling_stay_integer():
    layers = {"first": chain(16, (128, 1), (32, 3), light=False), "last": nn.Conv2d(32, 16, 7, padding=3)}
    net = Function(lambda x, first, last: last(resize(first(x), (112, 112))).relu().neg(), **layers)
    result = lowered(compiled(net, x := noise(1, 16, 56, 56)), "cpu", "int8", [x])
    expected = eager(net, x)
    assert (result.backend()(x) - expected).std() < 0.05 * expected.std()
    for node in result.judged.graph:
        if node.op_type in ("Add", "Conv"):
            assert node.inputs[0].producer().op_type in ("DequantizeLinear", "QuantizeLinear")
    assert "Add" in op_types(result.judged)


@pytest.mark.parametrize("target", options.TARGETS)
def test_layers_kept_in_float_are_not_quantized(blocks, target):
    net, model = blocks
    names = list(layers(model.graph))
    assert lowered(model, target, "int8", [X], in_float=names[:2]).facts["float_layers"] == names[:2]
    result = lowered(model, target, "int8", [X], in_float=names)
    assert "QuantizeLinear" not in op_types(result.judged)
    assert_close(result.backend()(X), eager(net, X), 2e-3)


@pytest.mark.parametrize("target", options.TARGETS)
def test_an_object_on_a_thousandth_of_the_pixels_survives_the_default_method(target):
    detector = nn.Sequential(nn.Conv2d(1, 16, 1, bias=False), nn.ReLU(), nn.Conv2d(16, 1, 1), nn.Sigmoid())
    nn.init.ones_(detector[0].weight), nn.init.ones_(detector[2].weight), nn.init.constant_(detector[2].bias, -16 * 6)
    x = noise(1, 1, 100, 100) * 0.2
    x[0, 0, 50:52, 50:55] = 8
    found = lowered(compiled(detector, x), target, "int8", [x], options.Options.method).backend()(x) > 0.5
    assert np.array_equal(found, x == 8)


def test_the_methods_clip_an_outlier_as_they_should():
    assert tuple(METHODS) == options.METHODS
    statistics = Statistics()
    statistics.count(np.append(noise(999_999), np.float32(40)).reshape(1000, 1000))
    highs = {method: choose_range(statistics, method, symmetric=True)[1] for method in METHODS}
    assert highs["minmax"] == 40
    assert highs["percentile"] == pytest.approx(4.26, rel=0.1)  # the normal distribution's 99.999th
    assert 3 < highs["entropy"] < 10
    assert highs["percentile"] < highs["mse"] < 20


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("value", [0, 2.5, -1])
def test_a_constant_tensor_gets_a_range_that_holds_it(method, value):
    statistics = Statistics()
    statistics.count(np.full((4, 4), value, np.float32))
    assert choose_range(statistics, method, symmetric=False) == pytest.approx((min(value, 0), max(value, 0)), rel=0.05)


def test_calibration_streams(blocks):
    def run(seeds):
        tracemalloc.start()
        statistics = calibrate(blocks[1], (noise(*X.shape, seed=seed) for seed in seeds))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return {key: choose_range(one, "mse", False) for key, one in statistics.items()}, peak

    (ranges, few), (shuffled, _), (_, many) = run(range(20)), run(range(19, -1, -1)), run(range(200))
    assert ranges == shuffled
    assert many < 1.2 * few

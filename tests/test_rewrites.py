"""Each exact pass: it fires, its result matches PyTorch, and it leaves a near miss alone."""

from itertools import pairwise

import pytest
import torch
from helpers import Function, assert_close, eager, lowered, noise, op_types
from torch import nn
from torch.nn import functional as F

from edgesod.compiler.capture import capture
from edgesod.compiler.simplify import simplify
from edgesod.graph import shape, weights
from edgesod.models.layers import chain, resize

fft = torch.fft


def rewritten(module, *sides):
    """The compiled graph, checked for both targets, and what each pass saved."""
    x = noise(*sides)
    for norm in filter(lambda one: isinstance(one, nn.BatchNorm2d), module.modules()):
        norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.bias.data.normal_()
    work = simplify(model := capture(module, x.shape))
    expected = eager(module, x)
    for target in ("cpu", "jetson"):
        assert_close(lowered(model, target).backend()(x), expected, 2e-5 * max(1, abs(expected).max()))
    changed = {after["pass"]: (before, after) for before, after in pairwise(work)}
    return model, {key: {what: a[what] - b[what] for what in ("macs", "fft_points")} for key, (a, b) in changed.items()}


def kernels(model):
    return [weights(node).shape for node in model.graph if node.op_type == "Conv"]


@pytest.mark.parametrize(
    ("function", "left"),
    [
        (lambda x: fft.ifft2(fft.fft2(x)).abs(), 0),
        (lambda x: fft.irfft2(fft.rfft2(x, norm="ortho"), s=x.shape[2:]), 0),
        (lambda x: fft.fft(fft.ifft(torch.complex(x, x.flip(2)), dim=1), dim=1).imag, 0),
        (lambda x: fft.irfft2(fft.rfft2(x)), 2),  # an odd side comes back even
        (lambda x: fft.rfft(fft.irfft(torch.complex(x, x.flip(2)))).imag, 2),
        (lambda x: fft.ifft(fft.fft2(x).flatten(2)).abs(), 2),
    ],
)
def test_only_a_true_round_trip_cancels(function, left):
    assert op_types(rewritten(Function(function), 2, 3, 6, 7)[0]).count("FFT") == left


@pytest.mark.parametrize("sides", [(5, 32), (6, 33), (1, 40)])
def test_a_real_signals_spectrum_is_halved_with_what_follows_it(sides):
    ramp = torch.rand(*sides)

    def parts(x):
        z, row = fft.fft2(x, norm="ortho"), fft.fft(x, norm="ortho")
        return (1 + z.abs()).log() + z.imag * z.real + z.real * ramp + row.imag + z.imag.relu()

    model, saved = rewritten(Function(parts), 2, 3, *sides)
    assert saved["halve_real_spectra"]["fft_points"] == 2 * 6 * sides[0] * ((sides[1] - 1) // 2)
    assert [shape(node.outputs[0])[-1] for node in model.graph if node.op_type == "Log"] == [sides[1] // 2 + 1]


@pytest.mark.parametrize(
    "function", [lambda x: fft.fft2(torch.complex(x, x * x)).abs(), lambda x: fft.ifft2(fft.fft2(x) * x).real]
)
def test_a_complex_signal_or_a_filtered_spectrum_stays_whole(function):
    assert rewritten(Function(function), 1, 2, 4, 32)[1]["halve_real_spectra"]["fft_points"] == 0


@pytest.mark.parametrize(("length", "largest"), [(1936, 44), (1031, 64), (2 * 263, 263), (256, 256)])
def test_long_transforms_are_factored(length, largest):
    def transforms(x):
        z = fft.rfft2(x, norm="ortho")
        return fft.irfft2(z * z, s=x.shape[2:], norm="ortho") + fft.ifft2(x.mT, norm="ortho").imag.mT

    graph = lowered(rewritten(Function(transforms), 1, 2, 3, length)[0], "cpu").judged.graph
    factors = [value for node in graph if node.op_type == "MatMul" for value in node.inputs if value.const_value]
    assert max(max(shape(value)) for value in factors) == 2 * largest  # a row for each part


def test_the_transform_of_a_learned_kernel_is_a_constant():
    kernel = torch.randn(3, 3, 3)
    model, _ = rewritten(Function(lambda x: fft.ifft2(fft.fft2(x) * fft.fft2(kernel, s=(6, 7))).real), 1, 3, 6, 7)
    assert op_types(model).count("FFT") == 2


@pytest.mark.parametrize(("other", "count"), [(lambda x: x, 1), (lambda x: x.flip(2), 2)])
def test_a_layer_that_runs_twice_on_one_map_runs_once(other, count):
    net = Function(lambda x, layer: layer(x) * layer(other(x)).relu(), layer=nn.Conv2d(3, 4, 3))
    assert len(kernels(rewritten(net, 1, 3, 6, 7)[0])) == count


@pytest.mark.parametrize(
    ("last", "expected"),
    [
        (nn.Conv2d(4, 4, 7, padding=3, groups=4), [(4, 1, 7, 7)]),
        (nn.Conv2d(4, 4, 3, padding=2, dilation=2, groups=4), [(4, 1, 3, 3), (4, 1, 5, 5)]),
    ],
)
def test_parallel_depthwise_kernels_merge(last, expected):
    layers = {"a": nn.Conv2d(4, 4, 3, padding=1, groups=4), "b": nn.Conv2d(4, 4, 5, padding=2, groups=4), "c": last}
    model, _ = rewritten(Function(lambda x, a, b, c: x + a(x) + x.sin() + b(x) + c(x), **layers), 2, 4, 9, 8)
    assert sorted(kernels(model)) == expected
    assert op_types(model).count("Add") == len(expected)


def test_a_cross_of_thin_kernels_is_not_filled_in():
    layers = {"a": nn.Conv2d(4, 4, (1, 7), padding=(0, 3)), "b": nn.Conv2d(4, 4, (7, 1), padding=(3, 0))}
    assert len(kernels(rewritten(Function(lambda x, a, b: a(x) + b(x), **layers), 1, 4, 9, 8)[0])) == 2


@pytest.mark.parametrize("dilation", [1, 3])
def test_a_linear_chain_folds_with_exact_borders(dilation):
    model, saved = rewritten(chain(32, (128, 1), (64, 3), (32, 1), light=False, dilation=dilation), 2, 32, 7, 9)
    assert kernels(model) == [(32, 32, 3, 3)]
    assert saved["fold_chains"]["macs"] == 2 * 63 * (32 * 128 + 128 * 64 * 9 + 64 * 32 - 32 * 32 * 9)


def test_a_strided_chain_folds_too():
    net = nn.Sequential(nn.Conv2d(8, 96, 1), nn.Conv2d(96, 8, 3, 2, 1))
    assert kernels(rewritten(net, 1, 8, 7, 8)[0]) == [(8, 8, 3, 3)]


@pytest.mark.parametrize(
    "layers",
    [
        [nn.Conv2d(16, 64, 1), nn.ReLU(), nn.Conv2d(64, 16, 1)],
        [nn.Conv2d(16, 2, 1), nn.Conv2d(2, 16, 1)],
        [nn.Conv2d(16, 64, 3, padding=1), nn.Conv2d(64, 16, 3, padding=1)],
        [nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.Conv2d(16, 16, 1)],
    ],
    ids=["activation", "bottleneck", "two spatial", "separable"],
)
def test_other_chains_stay(layers):
    assert len(kernels(rewritten(nn.Sequential(*layers), 1, 16, 6, 7)[0])) == 2


@pytest.mark.parametrize(("dilation", "taps"), [(5, (3, 3)), (6, (1, 3)), (8, (1, 1))])
def test_taps_that_never_touch_the_map_go(dilation, taps):
    model, _ = rewritten(nn.Conv2d(3, 4, 3, padding=dilation, dilation=dilation), 1, 3, 6, 8)
    assert kernels(model) == [(4, 3, *taps)]


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: resize(x, (12, 14)),
        lambda x: resize(x, (12, 14), align_corners=True),
        lambda x: F.interpolate(x, scale_factor=2),
    ],
)
def test_a_pointwise_layer_moves_ahead_of_upsampling(grow):
    def unit(x, alone, joined):
        deep = F.avg_pool2d(x, 2)
        return alone(grow(deep.sin())) * joined(torch.cat([x, grow(deep), x.cos()], 1))

    net = Function(unit, alone=nn.Conv2d(8, 4, 1), joined=nn.Conv2d(24, 4, 1))
    assert rewritten(net, 2, 8, 12, 14)[1]["convolve_before_upsampling"]["macs"] == 2 * 2 * 32 * (168 - 42)


@pytest.mark.parametrize(("layer", "size"), [((8, 4, 3), 12), ((8, 16, 1), 12), ((8, 4, 1), 3)])
def test_a_spatial_or_widening_layer_or_a_shrinking_stays(layer, size):
    net = Function(lambda x, layer: layer(resize(x, (size, size))), layer=nn.Conv2d(*layer))
    assert rewritten(net, 1, 8, 6, 6)[1]["convolve_before_upsampling"]["macs"] == 0


@pytest.mark.parametrize(("outputs", "inputs"), [(2, [3, 1]), (16, [4])])
def test_only_a_layer_with_few_outputs_takes_a_join_apart(outputs, inputs):
    net = Function(lambda x, layer: layer(torch.cat([x, x[:, :1].sin()], 1)), layer=nn.Conv2d(4, outputs, 1))
    assert sorted((sides[1] for sides in kernels(rewritten(net, 1, 3, 5, 6)[0])), reverse=True) == inputs


def _attend(x, axis):
    values = torch.from_numpy(noise(5, 4, seed=1))
    return (x.flatten(2).mT[..., [0, 1, 2, 3, 0]].softmax(axis) @ values).mT.reshape(x.shape)


@pytest.mark.parametrize(
    ("before", "folds"),
    [
        (lambda x, a, b: a(x) + resize(b(F.avg_pool2d(x, 2)), (6, 8)), True),
        (lambda x, a, b: a(x) + x.sin(), False),
        (lambda x, a, b: a(x) + b(x.amax(2, keepdim=True)), False),
        (lambda x, a, b: _attend(x, -1), True),
        (lambda x, a, b: _attend(x, -2), False),
    ],
)
def test_normalisation_folds_through_sums_and_attention(before, folds):
    layers = {"a": nn.Conv2d(4, 4, 1), "b": nn.Conv2d(4, 4, 1, bias=False), "norm": nn.BatchNorm2d(4)}
    model, _ = rewritten(Function(lambda x, a, b, norm: norm(before(x, a, b)).neg(), **layers), 2, 4, 6, 8)
    assert ("Mul" not in op_types(model)) == folds


@pytest.mark.parametrize(("side", "corners", "fires"), [(7, 0, True), (9, 0, True), (7, 1, False), (3, 0, False)])
def test_a_large_kernel_folds_into_the_doubling_before_it(side, corners, fires):
    layer = nn.Conv2d(3, 2, side, padding=side // 2)
    net = Function(lambda x, layer: layer(resize(x, (120, 126), bool(corners))), layer=layer)
    assert (rewritten(net, 2, 3, 60, 63)[1]["fold_upsampling"]["macs"] > 0) == fires


@pytest.mark.parametrize(
    ("function", "side", "chunks"),
    [
        (lambda t: F.scaled_dot_product_attention(t, t.sin(), t), 41, 5),
        (lambda t: (t @ t.mT / 3).softmax(-1) @ t, 41, 5),
        (lambda t: (t @ t.mT).softmax(-2) @ t, 41, 1),
        (lambda t: (t @ t.mT).softmax(-1) @ t, 20, 1),
    ],
)
def test_large_attention_runs_in_chunks_on_the_cpu(function, side, chunks):
    model, _ = rewritten(Function(lambda x: function(x.flatten(2).mT[:, None])), 1, 4, side, side)
    assert [op_types(lowered(model, target).judged).count("Softmax") for target in ("cpu", "jetson")] == [chunks, 1]


def _windows(x, pads=(0, 0, 0, 3, 0, 1), **how):
    return F.pad(x, pads, **how).unflatten(1, (2, -1)).transpose(1, 3).flatten(0, 1)


@pytest.mark.parametrize(
    ("before", "saved"),
    [
        (_windows, 6 * 10 - 5 * 7),
        (lambda x: F.pad(x, (0, 0, 2, 1)), 5 * 3),
        (lambda x: _windows(x, value=0.5), 0),
        (lambda x: _windows(x[..., :5], (1, 2, 0, 3, 0, 1)), 0),
        (lambda x: F.pad(x, (0, 0, 1, 1), mode="replicate"), 0),
        (lambda x: F.pad(x, (0, 0, 0, 1)).mT, 0),
        (lambda x: _windows(x).mT.reshape(-1, 8), 0),
    ],
)
def test_a_linear_layer_skips_rows_of_zeros(before, saved):
    net = Function(lambda x, layer: layer(before(x)).reshape(2, 1, -1, 12), layer=nn.Linear(8, 12))
    assert rewritten(net, 2, 5, 7, 8)[1]["multiply_before_padding"]["macs"] == 2 * saved * 8 * 12


@pytest.mark.parametrize(
    "options",
    [
        {"kernel_size": 2, "stride": 2},
        {"kernel_size": 4, "stride": 2, "padding": 1, "bias": False},
        {"kernel_size": 3, "stride": 2, "padding": 1, "output_padding": 1},
        {"kernel_size": (4, 2), "stride": (2, 3), "padding": (3, 0), "output_padding": (1, 2)},
        {"kernel_size": 3, "padding": 1, "dilation": (2, 3)},
        {"kernel_size": 1, "stride": 2, "padding": 2},
        {"kernel_size": 3, "stride": 3, "groups": 2},
        {"kernel_size": 4, "stride": 2, "padding": 1, "groups": 6},
    ],
    ids=str,
)
@pytest.mark.parametrize("after", [nn.Identity(), nn.Sequential(nn.BatchNorm2d(12), nn.ReLU())], ids=["", "rectified"])
def test_a_transposed_convolution_becomes_an_ordinary_one(after, options):
    model, _ = rewritten(nn.Sequential(nn.ConvTranspose2d(6, 12, **options), after), 2, 6, 5, 7)
    assert "ConvTranspose" not in op_types(model)
    assert all(node.inputs[0].producer().op_type == "Conv" for node in model.graph if node.op_type == "Relu")


def test_a_transposed_convolution_with_computed_weights_stays():
    assert "ConvTranspose" in op_types(rewritten(Function(lambda x: F.conv_transpose2d(x, x, stride=2)), 3, 3, 4, 4)[0])


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (lambda x: F.adaptive_avg_pool2d(x, (3, 5)), 2),
        (lambda x: F.adaptive_avg_pool2d(x, (20, None)), 2),
        (lambda x: F.adaptive_avg_pool2d(x, (7, 3)), 0),
        (lambda x: F.interpolate(x, (5, 20), mode="bilinear", antialias=True), 2),
        (lambda x: F.interpolate(x, scale_factor=0.4, mode="bicubic", antialias=True), 2),
        (lambda x: F.interpolate(x, (30, 4), mode="bicubic", antialias=True, align_corners=True), 2),
        (lambda x: F.interpolate(x, (1, 4), mode="bilinear", antialias=True, align_corners=True), 2),
        (lambda x: torch.einsum("bchw,bdhw->bdc", x, x.sin()), 1),
        (lambda x: torch.einsum("...hw,...gw,...gv->...hv", x, x.sin(), x), 2),
    ],
)
def test_uneven_pooling_antialiasing_and_einsum_are_matrix_products(function, products):
    found = op_types(rewritten(Function(function), 2, 3, 14, 9)[0])
    assert found.count("MatMul") == products
    assert not {"Einsum", "GatherND", "Resize"} & set(found)

import numpy as np
import onnx
import pytest
import torch
from helpers import Function, assert_close, compiled, eager, lowered, noise, op_types
from timm.models.swin_transformer import SwinTransformerBlock
from torch import nn
from torch.nn import functional as F

from edgesod import InputError
from edgesod.compiler.capture import Probability
from edgesod.graph import MOVES, fingerprint, serialise, weights
from edgesod.models.layers import conv_bn, dynamic_conv

FP32 = 1e-4  # rounding in sums of a few hundred terms of order one


def check(module, x, tolerance=FP32):
    model = compiled(module, x)
    for target in ("cpu", "jetson"):
        assert_close(lowered(model, target).backend()(x), eager(module, x), tolerance)
    return model


def test_a_spectral_filter_leaves_no_dft_and_nothing_complex():
    gains = torch.rand(12, 10)
    model = check(Function(lambda x: torch.fft.ifft2(torch.fft.fft2(x) * gains).abs()), noise(1, 3, 12, 10))
    assert [len(node.inputs) for node in model.graph if node.op_type == "FFT"] == [1, 2]
    native, plugins = lowered(model, "jetson").graphs.values()
    for graph in (lowered(model, "cpu").judged, native):
        onnx.checker.check_model(proto := onnx.load_from_string(serialise(graph)), full_check=True)
        assert (proto.ir_version, [(o.domain, o.version) for o in proto.opset_import]) == (9, [("", 20)])
        assert not {"DFT", "FFT"} & set(op_types(graph))
        assert not [v for node in graph.graph for v in node.outputs if v.dtype and "COMPLEX" in v.dtype.name]
    nodes = [node for node in plugins.graph if node.domain]
    assert [(n.attributes["plugin_namespace"].value, n.attributes["plugin_version"].value) for n in nodes] == [
        ("edgesod", "1")
    ]
    assert not plugins.functions


@pytest.mark.parametrize("size", [(8, 8), (7, 9), (12, 10)])
def test_real_transforms_match_numpy_under_every_normalisation(size):
    norms = ("backward", "ortho", "forward")

    def transforms(x):
        spectra = [torch.fft.rfft2(x, norm=norm) for norm in norms]
        back = [torch.fft.irfft2(z, s=size, norm=norm) for z, norm in zip(spectra, norms, strict=True)]
        return torch.cat([*(part for z in spectra for part in (z.real, z.imag)), *back], -1)

    x = noise(2, 3, *size)
    spectra = [np.fft.rfft2(x, norm=norm) for norm in norms]
    expected = np.concatenate([*(part for z in spectra for part in (z.real, z.imag)), x, x, x], -1)
    assert_close(lowered(compiled(Function(transforms), x), "cpu").backend()(x), expected, FP32)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.fft.ifft(torch.fft.fft(x, dim=1) * torch.fft.fft(x.flip(3), dim=1).conj(), dim=1).real,
        lambda x: torch.fft.irfftn(torch.fft.rfftn(x, dim=(1, 2, 3)) * 0.5, s=x.shape[1:], dim=(1, 2, 3)),
        lambda x: torch.view_as_real(torch.polar(x.abs(), torch.complex(x, x.flip(2)).angle())).sum(-1),
        lambda x: torch.fft.fft2(x, dim=(3, 1)).permute(0, 1, 3, 2).sum(2, keepdim=True).imag,
    ],
    ids=["correlation", "three axes", "polar", "moved axes"],
)
def test_complex_arithmetic(function):
    check(Function(function), noise(2, 3, 5, 6))


def test_an_unsupported_complex_operation_names_its_module():
    net = nn.Sequential(nn.Identity(), Function(lambda x: torch.linalg.inv(torch.fft.fft2(x)).real))
    with pytest.raises(InputError, match=r"linalg_inv.* in module 1 "):
        compiled(net, noise(1, 1, 4, 4))


@pytest.mark.parametrize("batch", [1, 3])
def test_a_per_sample_convolution_equals_a_plain_loop(batch):
    x = noise(batch, 2, 6, 7)
    model = compiled(Function(lambda x: dynamic_conv(x, x[:, :, :3, :3])), x)
    assert op_types(model).count("DynamicConv") == 1
    looped = torch.cat([F.conv2d(one[None], one[:, None, :3, :3], padding=1, groups=2) for one in torch.from_numpy(x)])
    for target in ("cpu", "jetson"):
        assert_close(lowered(model, target).backend()(x), looped.numpy(), FP32)
    with pytest.raises(InputError, match=rf"batch of shape \({batch}, 2, 6, 7\), not \(2, 2, 6, 7\)"):
        lowered(model, "cpu").backend()(noise(2, 2, 6, 7))


def test_a_dynamic_bias_is_kept_and_every_computed_value_has_a_module_path():
    net = Function(lambda x: F.conv2d(x, x[0, :, None, :3, :3], x[0, :, 0, 0], padding=1, groups=2).neg())
    model = check(net, noise(1, 2, 6, 7))
    computed = [node.outputs[0].name for node in model.graph if node.op_type not in MOVES]
    assert computed == ["/Conv_0.unbiased", "/Conv_0", "probability"]


def test_other_convolutions_stay_convolutions():
    def near_misses(x, fixed):
        mixing = F.conv2d(x, x[:, :, :3, :3], padding=1)
        unpadded = F.conv2d(x, x[0, :, None, :3, :3], groups=2)
        return fixed(x) + mixing + unpadded.mean()

    model = check(Function(near_misses, fixed=nn.Conv2d(2, 2, 3, padding=1, groups=2)), noise(1, 2, 6, 7))
    assert op_types(model).count("Conv") == 3


def test_shifted_windows_keep_the_images_of_a_batch_apart():
    block = SwinTransformerBlock(8, (6, 6), num_heads=2, window_size=4, shift_size=2)
    net, x = Function(lambda x, block: block(x.permute(0, 2, 3, 1)), block=block), noise(3, 8, 6, 6)
    alone = np.concatenate([eager(net, one[None]) for one in x])
    assert_close(lowered(compiled(net, x), "cpu").backend()(x), alone, FP32)


def test_normalisation_folds_and_training_outputs_go():
    main, side = conv_bn(3, 4, 3), nn.Conv2d(3, 1, 1)
    main.train()(torch.randn(8, 3, 5, 5) * 3 + 1)
    model = check(
        Probability(Function(lambda x, main, side: (main(x), side(x)), main=main, side=side)), noise(1, 3, 5, 5)
    )
    assert op_types(model) == ["Conv", "Relu", "Sigmoid"]
    assert model.graph[1].outputs[0].name == "layers.main.2/Relu_0"
    assert b"helpers.py" not in serialise(model)


@pytest.mark.parametrize("shared", [False, True])
def test_channels_are_equalised_unless_the_map_has_another_reader(shared):
    first, second = conv_bn(3, 4, 1), nn.Conv2d(4, 4, 3, padding=1, groups=4)
    first[1].weight.data = torch.tensor([1, 8, -0.5, 2])
    net = Function(lambda x, first, second: second(y := first(x)) + (y if shared else 1), first=first, second=second)
    folded = weights(check(net, noise(1, 3, 5, 5)).graph[0])
    gains = np.abs(folded / first[0].weight.detach().numpy())[:, 0, 0, 0]
    assert gains == pytest.approx([1, 8, 0.5, 2] if shared else [8] * 4, rel=1e-4)


@pytest.mark.parametrize(("widest", "spread"), [(27, 9), (3, 3)])
def test_only_a_very_uneven_residual_sum_is_equalised(widest, spread):
    layers = {"skip": conv_bn(3, 4, 1, None), "body": conv_bn(4, 4, 1, None), "reader": nn.Conv2d(7, 16, 1)}
    layers["skip"][1].weight.data = torch.full([4], 1e-3)
    layers["body"][1].weight.data = torch.tensor([1.0, widest, 1, 1])
    net = Function(lambda x, skip, body, reader: reader(torch.cat([x, body(y := skip(x)) + y], 1)), **layers)
    model = check(net, noise(1, 3, 5, 5))
    gains = (weights(model.graph[-1]) / layers["reader"].weight.detach().numpy())[0, :, 0, 0]
    assert gains == pytest.approx([1, 1, 1, 1, widest / spread, 1, 1], rel=1e-3)
    assert op_types(model).count("Conv") == 3 + (widest != spread)


@pytest.mark.parametrize(("widest", "convolutions"), [(25, 3), (3, 2)])
def test_a_depthwise_reader_of_an_uneven_shared_map_gets_an_even_copy(widest, convolutions):
    first, second = conv_bn(3, 4, 1, None), nn.Conv2d(4, 4, 3, padding=1, groups=4)
    first[1].weight.data = torch.tensor([1.0, widest, 1, 1])
    model = check(Function(lambda x, a, b: b(y := a(x)) * y.sin(), a=first, b=second), noise(1, 3, 5, 5))
    assert op_types(model).count("Conv") == convolutions
    (reader,) = (node for node in model.graph if node.op_type == "Conv" and weights(node).shape[1] == 1)
    gains = (weights(reader.inputs[0].producer()) / first[0].weight.detach().numpy())[:, 0, 0, 0]
    assert gains == pytest.approx([25] * 4 if widest == 25 else [1, 3, 1, 1], rel=1e-4)


def test_a_normalisation_that_follows_no_layer_becomes_arithmetic():
    norm = nn.BatchNorm2d(3)
    norm.running_mean.normal_(), norm.running_var.uniform_(0.5, 2), norm.weight.data.normal_(), norm.bias.data.normal_()
    assert op_types(check(Function(lambda x, norm: norm(x.abs()), norm=norm), noise(2, 3, 4, 4))) == [
        "Abs",
        "Mul",
        "Add",
    ]


def test_a_tiny_epsilon_survives():
    check(Function(lambda x: x / (x * x + 1e-8).sqrt()), np.zeros((1, 1, 2, 2), np.float32))


def test_whole_map_reductions_are_rewritten_for_the_cpu_and_others_are_not():
    def pools(x):
        whole = x.mean((2, 3)) + x.amax((2, 3)) + (x * x[:, :1].sigmoid()).sum((2, 3))
        return whole + x.mean((1, 2)).sum() + (x * x.sigmoid()).sum((2, 3))

    kinds = op_types(lowered(check(Function(pools), noise(2, 4, 5, 6)), "cpu").judged)
    counts = [kinds.count(kind) for kind in ("GlobalAveragePool", "MaxPool", "MatMul", "ReduceMean", "ReduceSum")]
    assert counts == [1, 1, 1, 1, 2]


def test_the_fingerprint_sees_weights_but_not_names():
    layer, x = nn.Conv2d(3, 4, 1), noise(1, 3, 4, 4)
    original = fingerprint(compiled(layer, x))
    assert fingerprint(compiled(nn.Sequential(layer), x)) == original
    layer.weight.data[0, 0] += 1e-6
    assert fingerprint(compiled(layer, x)) != original

import os
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import cli_json, refusal

import edgesod
from edgesod.models.checkpoint import Checkpoint
from edgesod.models.layers import dynamic_conv
from edgesod.models.pcfnet import EDGE, PAPER
from edgesod.models.phase_congruency import phase_congruency
from edgesod.models.registry import NETWORKS, find_network
from edgesod.tensorfile import pack_arrays
from edgesod.training.recipes import make_recipe, usual_values
from edgesod.training.trainer import batch_loss

SHIPPED = NETWORKS[0].shipped_weights
#: Millions of parameters, and the tolerance: wider for the two networks without released code.
PUBLISHED = {
    "pcfnet": (117.29, 0.03),
    "udcnet": (72.20, 0.001),
    "dpuformer": (44.20, 0.001),
    "dafnet": (29.35, 0.001),
    "gcrnet": (26.8, 0.03),
}
VARIANTS = [
    find_network("pcfnet", "edge", {"kernels": "separable"}),
    find_network("udcnet", "paper", {"backbone": "pvtv2", "width": 32, "fpsa": "paper"}),
    find_network("dafnet", "paper", {"backbone": "res2net50"}),
]


def test_sizes_meet_their_limits():
    listed = {(model["name"], model["size"]): model for model in cli_json("models")}
    listed.pop(("tiny", "edge"), None)  # which other tests register
    assert len(listed) == 2 * len(PUBLISHED)
    for name, (millions, tolerance) in PUBLISHED.items():
        assert listed[name, "paper"]["parameters"] == pytest.approx(millions * 1e6, rel=tolerance)
        assert listed[name, "paper"]["accuracy"] is None
        assert listed[name, "edge"]["accuracy"]["s_measure"] > 0.9
        assert 0 < listed[name, "edge"]["parameters"] <= 4e6
        assert 0 < listed[name, "edge"]["macs"] <= 2e9
    edge = listed["pcfnet", "edge"]
    assert listed["pcfnet", "paper"]["macs"] == pytest.approx(126.94e9, rel=0.05)
    assert edge["parameters"] == sum(p.numel() for p in edgesod.create_model("pcfnet").parameters())
    assert (edge["input_size"], edge["mean"]) == (320, [0.485, 0.456, 0.406])


@pytest.mark.parametrize(("width", "millions"), [(64, 49.04), (96, 58.79), (160, 89.27), (256, 162.46)])
def test_udcnets_other_widths_have_the_papers_sizes(width, millions):
    with torch.device("meta"):
        net = edgesod.create_model("udcnet", "paper", None, options={"width": width})
    assert sum(p.numel() for p in net.parameters()) == pytest.approx(millions * 1e6, rel=1e-3)


@pytest.mark.parametrize("network", [*NETWORKS, *VARIANTS], ids=str)
def test_the_loss_reaches_every_parameter(network):
    size = (2 * network.multiple, 3 * network.multiple)
    net, images = network.build(size), torch.randn(2, 3, *size)
    mask = (torch.rand(2, 1, *size) > 0.8).float()
    mask[1] = 0
    batch_loss(net.train()(images), mask, make_recipe(usual_values(network.name, network.size)), 0.5).backward()
    assert not [name for name, p in net.named_parameters() if p.grad is None or not p.grad.isfinite().all()]
    assert net.eval()(images).shape == mask.shape


@pytest.mark.parametrize("network", [*NETWORKS, *VARIANTS], ids=str)
def test_an_impossible_input_size_gets_the_nearest_valid_ones(network):
    with pytest.raises(edgesod.InputError, match=f"nearest are 192 and {192 + network.multiple}"):
        network.build((192, 200))


@pytest.mark.parametrize("network", NETWORKS, ids=str)
def test_weights_fit_every_input_size(network):
    with torch.device("meta"):
        small, usual = (network.build(size).state_dict() for size in ((64, 96), network.preprocessing.size))
    assert {key: one.shape for key, one in small.items()} == {key: one.shape for key, one in usual.items()}


@pytest.mark.parametrize("config", [EDGE.phase, PAPER.phase], ids=["edge", "paper"])
def test_phase_congruency_marks_edges_and_nothing_in_a_flat_image(config):
    z = torch.zeros(1, 1, 56, 56)
    z[..., 16:40, 16:40] = 1
    congruency = phase_congruency(z, config)
    assert congruency[0, 0, 15:17, 28].mean() > 0.3 > 3 * congruency[0, 0, :3, :3].mean()
    assert (
        torch.allclose(phase_congruency(z.roll(5, 3), config), congruency.roll(5, 3), atol=1e-3) or not config.circular
    )
    flat = torch.full_like(z, 3.0, requires_grad=True)
    (result := phase_congruency(flat, config)).sum().backward()
    assert result.max() < 1e-3
    assert flat.grad.isfinite().all()


def test_each_sample_gets_its_own_kernel():
    x, kernels = torch.randn(3, 1, 6, 7), torch.randn(3, 1, 3, 3)
    looped = [torch.nn.functional.conv2d(x[i : i + 1], kernels[i : i + 1], padding=1) for i in range(3)]
    assert torch.allclose(dynamic_conv(x, kernels), torch.cat(looped), atol=1e-5)


@pytest.mark.parametrize("network", [one for one in NETWORKS if one.size == "edge"], ids=str)
def test_shipped_weights_are_small_fp16_and_credited(network):
    checkpoint = Checkpoint.read(network.shipped_weights)
    assert network.shipped_weights.stat().st_size + network.shipped_record.stat().st_size < 32e6 / 5
    assert {tensor.dtype for tensor in checkpoint.tensors.values() if tensor.ndim > 1} == {np.dtype(np.float16)}
    assert "EORSSD" in checkpoint.notes["credit"]


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_checkpoint_is_never_unpickled(tmp_path):
    (tmp_path / "a.pth").write_bytes(pickle.dumps(Trap(tmp_path / "ran")))
    assert "never run" in refusal("export", "--model", "pcfnet", "--weights", tmp_path / "a.pth")
    assert not (tmp_path / "ran").exists()


def changed(**tensors):
    original = Checkpoint.read(SHIPPED)
    return replace(original, tensors=original.tensors | tensors)


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: path.write_bytes(b""), "neither"),
        (lambda path: torch.save([1, 2], path), "other than a state dict"),
        (lambda path: torch.save({"a": torch.ones(1)}, path), "not of a released network"),
        (lambda path: None, "There is no checkpoint"),
        (lambda path: path.write_bytes(SHIPPED.read_bytes()[:-100]), "truncated"),
        (lambda path: path.write_bytes(NETWORKS[0].shipped_record.read_bytes()), "not an edgesod checkpoint"),
        (lambda path: path.write_bytes(pack_arrays("checkpoint", 99, {}, {})), "Upgrade edgesod"),
        (lambda path: changed(**{"head.bias": np.zeros(5, np.float32)}).save(path), "head.bias"),
        (lambda path: changed(**{"head.bias": np.full(1, np.nan, np.float32)}).save(path), "NaN"),
    ],
)
def test_wrong_weights_get_one_message(tmp_path, write, message):
    write(path := tmp_path / "weights.safetensors")
    assert message in refusal("export", "--model", "pcfnet", "--weights", path, "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--model", "resnet"], "Known: pcfnet"),
        (["--model", "pcfnet", "--size", "huge"], "Known: edge, paper"),
        (["--model", "pcfnet", "--size", "paper"], "--untrained"),
        (["--weights", SHIPPED, "--size", "paper"], "holds weights for pcfnet (edge)"),
        (["--model", "pcfnet", "--input-size", "230"], "224 and 256"),
        (["--model", "pcfnet", "--input-size", "256"], "input size 320x320, not 256x256"),
        (["--model", "pcfnet", "--max-drop", "nan"], "--max-drop"),
        (["--model", "pcfnet", "--batch", "0"], "--batch"),
        (["--model", "udcnet", "--size", "paper", "--option", "backbone=vgg"], "Known: resnet50, pvtv2"),
        (["--model", "udcnet", "--size", "paper", "--option", "depth=2"], "Known: backbone, width, fpsa"),
        (["--model", "gcrnet", "--option", "width=64"], "takes no --option"),
        (["--model", "pcfnet", "--option", "width"], "KEY=VALUE"),
        ([], "--model"),
    ],
)
def test_a_wrong_call_says_what_to_do(arguments, message, tmp_path):
    assert message in refusal("export", *arguments, "--out", tmp_path / "out")

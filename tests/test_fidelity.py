"""Our networks against outputs of the released ones, and checkpoints in the released names."""

import functools

import numpy as np
import pytest
import released
import torch
from helpers import refusal

import edgesod
from edgesod.models.checkpoint import Checkpoint, find_weights
from edgesod.models.dual_domain import FrequencyPerception
from edgesod.models.factory import load_backbone
from edgesod.ops.resampling import pool_to

SLOW = pytest.mark.slow
#: The reference's names for `Supervised.logits` and `.edges`.
OUTPUTS = {
    "udcnet": "s2 s3 s4 s5 s6 e2 e3 e4 e5",
    "udcnet_pvt": "s2 s3 s4 s5 s6 e2 e3 e4 e5",
    "dpuformer": "p1 p2 p3 p4 p5",
    "dafnet": "mask edge",
}
state_dict = functools.lru_cache(1)(released.state_dict)


@pytest.mark.parametrize(
    ("name", "height", "width"),
    [
        ("udcnet", 96, 128),
        pytest.param("udcnet", 352, 352, marks=SLOW),
        ("udcnet_pvt", 96, 128),
        ("dpuformer", 96, 128),
        pytest.param("dpuformer", 352, 352, marks=SLOW),
        ("dafnet", 64, 96),
    ],
)
def test_the_reference_outputs(reference, name, height, width, tmp_path):
    torch.save({f"module.{key}": value for key, value in state_dict(reference, name).items()}, tmp_path / "a.pth")
    checkpoint = Checkpoint.read(tmp_path / "a.pth")
    net = checkpoint.network.build((height, width)).double().eval()
    checkpoint.load_into(net)
    image, expected = (
        2 * released.uniform("input", (1, 3, height, width)),
        np.load(reference / f"{name}_{height}x{width}.npz"),
    )
    for dtype, tolerance in ((torch.float64, 1e-9), (torch.float32, 1e-4)):
        net.to(dtype).eval()
        with torch.no_grad():
            prediction = net(image.to(dtype))
            net.training = True  # for its side outputs; its layers stay as they are
            output = net(image.to(dtype))
        assert torch.equal(prediction, output.logits[0])
        for label, actual in zip(OUTPUTS[name].split(), [*output.logits, *output.edges], strict=True):
            wanted = expected[f"out:{label}"]
            step = height // len(wanted)
            error = np.abs(actual[0, 0, ::step, ::step].numpy() - wanted).max() / np.abs(wanted).max()
            assert error <= tolerance, (label, dtype)


def test_a_released_file_with_other_keys_is_refused_by_their_names(reference, tmp_path):
    state = {key: value.float() for key, value in state_dict(reference, "dafnet").items()}
    state["head.0.stray"], state["encoder.AF3.conv_1.conv.weight"] = state.pop("encoder.GCA2.gfa.delta"), torch.ones(3)
    torch.save(state, tmp_path / "a.pth")
    message = refusal("export", "--weights", tmp_path / "a.pth")
    assert "Missing: encoder.GCA2.gfa.delta. Extra: head.0.stray. Of another shape: encoder.AF3.conv_1" in message


def test_dafnets_backbone_is_matched_by_order_and_its_input_is_normalised_as_released(reference, tmp_path):
    state = {key: value.float() for key, value in state_dict(reference, "dafnet").items()}
    torch.save(state, tmp_path / "a.pth")
    renamed = {key.replace("encoder.C3.", "encoder.C3.1"): value for key, value in state.items()}
    torch.save({"state_dict": renamed}, tmp_path / "b.PKL")
    first, second = (find_weights("dafnet", None, tmp_path / name)[1] for name in ("a.pth", "b.PKL"))
    assert first.digest == second.digest
    assert first.preprocessing.std == (0.1148, 0.1042, 0.0990)
    assert "weights for dafnet (paper)" in refusal("export", "--model", "udcnet", "--weights", tmp_path / "a.pth")


def test_a_file_in_pytorchs_old_format_is_refused_with_the_way_to_convert_it(tmp_path):
    torch.save({"weight": torch.ones(2)}, tmp_path / "old.pth", _use_new_zipfile_serialization=False)
    assert "before 1.6" in refusal("export", "--weights", tmp_path / "old.pth")


def test_the_authors_encoder_alone_starts_a_backbone(reference, tmp_path):
    state, prefix = state_dict(reference, "dpuformer"), "shared_encoder."
    encoder = {key.removeprefix(prefix): value.float() for key, value in state.items() if key.startswith(prefix)}
    torch.save(encoder | {"head.weight": torch.ones(1000, 512)}, tmp_path / "encoder.pth")
    net = edgesod.create_model("dpuformer", "paper", weights=None)
    load_backbone(net, find_weights("dpuformer", "paper", None)[0], tmp_path / "encoder.pth")
    assert torch.equal(net.backbone.stages[2].blocks[9].glma.query.weight[..., 0, 0], encoder["block3.9.attn.q.weight"])


@pytest.mark.parametrize("as_released", [True, False])
def test_fpsa_equals_attention_on_the_spectra(as_released):
    layer, x = FrequencyPerception(16, 2, as_released).double(), torch.randn(2, 16, 5, 6, dtype=torch.float64)
    query, key, value = (torch.fft.fft2(one(x)).reshape(2, 2, 8, 30) for one in layer.qkv)
    scores = (query / query.norm(dim=-1, keepdim=True)) @ (key / key.norm(dim=-1, keepdim=True)).mT
    mixed = torch.complex(scores.real.softmax(-1), scores.imag.softmax(-1)) @ value
    back = torch.fft.ifft2(mixed if as_released else mixed.reshape(x.shape))
    assert torch.allclose(layer(x), layer.project(back.abs().reshape(x.shape)), atol=1e-9)


@pytest.mark.parametrize("sides", [(16, 24), (7, 10), (3, 20)])
def test_pooling_to_a_grid_is_adaptive_pooling(sides):
    x = torch.randn(2, 3, *sides)
    assert torch.allclose(pool_to(x, (8, 8)), torch.nn.functional.adaptive_avg_pool2d(x, 8), atol=1e-6)

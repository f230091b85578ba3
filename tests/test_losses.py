import math

import pytest
import torch
from torch.nn import functional as F

from edgesod.models.outputs import Supervised
from edgesod.training.losses import LOSSES, boundary, surroundings
from edgesod.training.optimise import rate_share
from edgesod.training.recipes import make_recipe, usual_values
from edgesod.training.trainer import batch_loss


def paper(model):
    return make_recipe(usual_values(model, "paper"))


def square():
    mask = torch.zeros(1, 1, 40, 48)
    mask[..., 10:30, 10:34] = 1
    return mask


@pytest.mark.parametrize(("name", "ratio"), [("pc_weight", 0), ("pc_weight_plus_one", 0.5)])
def test_the_two_finest_maps_are_weighted_by_phase_congruency(name, ratio):
    congruency = torch.zeros(1, 1, 8, 8, requires_grad=True)
    congruency.data[..., 4:] = 1
    logits = [torch.zeros(1, 1, 8, 8, requires_grad=True) for _ in range(6)]
    LOSSES[name](Supervised(logits, congruency=congruency), torch.ones(1, 1, 8, 8), 0).backward()
    ratios = [float(side.grad[0, 0, 0, 0] / side.grad[0, 0, 0, 7]) for side in logits]
    assert ratios == pytest.approx([ratio] * 2 + [1] * 4)
    assert congruency.grad is None


def test_the_structure_and_surrounding_losses_follow_their_formulas():
    mask, logits, edges = square(), torch.randn(1, 1, 40, 48), torch.rand(1, 1, 40, 48)
    w, p, band = 1 + 5 * (F.avg_pool2d(mask, 31, 1, 15) - mask).abs(), logits.sigmoid(), boundary(mask, 2, 1)
    assert torch.allclose(surroundings(mask), w, atol=1e-5)
    entropy = (w * F.binary_cross_entropy(p, mask, reduction="none")).sum() / w.sum()
    iou = 1 - ((w * p * mask).sum() + 1) / ((w * (p + mask - p * mask)).sum() + 1)
    dice = 1 - (2 * (edges * band).sum() + 1) / (edges.square().sum() + band.sum() + 1)
    expected = 1.75 * (entropy + iou) + 0.75 * dice + (1 - (2 * p - 1) ** 2).mean()
    assert torch.allclose(LOSSES["structure"](Supervised([logits] * 3, [edges] * 2), mask, 0.5), expected)
    assert torch.allclose(LOSSES["surrounding"](Supervised([logits] * 3), mask, 0.5), 3 * entropy)


def test_a_boundary_is_a_band_along_the_outline_and_not_along_the_frame():
    assert boundary(square(), 2, 1)[0, 0, 20].nonzero().flatten().tolist() == [9, 10, 11, 32, 33, 34]
    assert not boundary(torch.ones(1, 1, 8, 8), 2, 1).any()


def test_balancing_gives_both_classes_equal_pull_and_still_teaches_an_empty_mask():
    masks, logits = torch.cat([square(), 0 * square()]), torch.zeros(2, 1, 40, 48, requires_grad=True)
    losses = LOSSES["class_balanced"](Supervised([logits]), masks, 0)
    losses.sum().backward()
    assert losses[0].item() == pytest.approx(0.7 * 2 * 0.25 * 0.75 * math.log(2))
    assert logits.grad[0].sum().item() == pytest.approx(0, abs=1e-6)
    assert (logits.grad[1] > 0).all()


@pytest.mark.parametrize(("epoch", "taught"), [(49.9, [True] * 4), (50, [False, True, False, True])])
def test_dafnets_last_ten_epochs_learn_from_the_harder_half(epoch, taught):
    masks = square().repeat(4, 1, 1, 1)
    logits = ((2 * masks - 1) * torch.tensor([3.0, -1, 2, 0]).view(4, 1, 1, 1)).requires_grad_()
    batch_loss(Supervised([logits]), masks, paper("dafnet"), epoch).backward()
    assert logits.grad.flatten(1).any(1).tolist() == taught


@pytest.mark.parametrize(
    ("model", "shares"),
    [
        ("pcfnet", {19: 1, 20: 0.5, 99: 1 / 16}),
        ("udcnet", {59: 1, 60: 0.1, 120: 0.01}),
        ("dpuformer", {39: 1, 40: 0.1}),
        ("dafnet", {0: 1, 20: 1, 40: 0.505, 60: 0.01}),
        ("gcrnet", {0: 1, 32: 0.5**0.9}),
    ],
)
def test_each_papers_schedule(model, shares):
    assert {epoch: rate_share(paper(model), epoch) for epoch in shares} == pytest.approx(shares)

"""A recipe's optimizer, and its learning rate over time."""

import math

import torch
from timm.optim.muon import Muon
from torch import nn

from edgesod.errors import InputError
from edgesod.training.qat import QUANTIZER
from edgesod.training.recipes import Recipe


def make_optimizer(net: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    """Each group keeps its highest rate as `peak`. Biases and normalisations do not decay."""
    members: dict[tuple[bool, bool], list[nn.Parameter]] = {}
    for name, parameter in net.named_parameters():
        if parameter.requires_grad:
            members.setdefault((name.startswith("backbone.") and QUANTIZER not in name, parameter.ndim > 1), []).append(
                parameter
            )
    groups = [
        {
            "params": parameters,
            "peak": recipe.backbone_rate if backbone else recipe.rate,
            "weight_decay": recipe.weight_decay * decays,
        }
        for (backbone, decays), parameters in members.items()
    ]
    real = not any(parameter.is_complex() for parameter in net.parameters())
    if recipe.optimizer == "muon" and not real:
        raise InputError("Muon takes no complex parameters. Pass --set optimizer=adamw.")
    if recipe.optimizer == "muon":
        return Muon(groups, momentum=0.9, nesterov=True, normalize_spatial=False, betas=(0.9, 0.99))
    if recipe.optimizer == "sgd":
        return torch.optim.SGD(groups, momentum=0.9, foreach=True)
    return (torch.optim.AdamW if recipe.optimizer == "adamw" else torch.optim.Adam)(groups, fused=real)


def rate_share(recipe: Recipe, epoch: float) -> float:
    """The share of the peak rates after a fractional number of epochs."""
    done = epoch / recipe.epochs
    return {
        "cosine": min(0.04 + done / 0.05, 1) * (1 + math.cos(math.pi * done)) / 2,
        "steps": recipe.decay ** (epoch // recipe.decay_epochs),
        "linear": min(1, 1 - 0.99 * (1.5 * done - 0.5)),
        "polynomial": (1 - done) ** 0.9,
    }[recipe.schedule]

"""How each network and size is trained."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from edgesod.training.augment import Augmentation
from edgesod.training.losses import pc_weight_loss


def warm_then_fade(epoch: float, epochs: int) -> float:
    """Up over the first 5% of the run, then down to zero along half a cosine."""
    done = epoch / epochs
    return min(0.04 + done / 0.05, 1) * (1 + math.cos(math.pi * done)) / 2


def halve_every_20(epoch: float, epochs: int) -> float:
    return 0.5 ** (epoch // 20)


@dataclass(frozen=True)
class Recipe:
    epochs: int
    batch: int
    backbone_rate: float
    rate: float
    weight_decay: float
    #: The factor on both rates after a (fractional) number of epochs, out of a total.
    schedule: Callable[[float, int], float]
    loss: Callable[[Any, Tensor], Tensor]
    augmentation: Augmentation


RECIPES = {
    ("pcfnet", "edge"): Recipe(
        epochs=90,
        batch=16,
        backbone_rate=3e-4,
        rate=3e-3,
        weight_decay=0.05,
        schedule=warm_then_fade,
        loss=partial(pc_weight_loss, paper=False),
        augmentation=Augmentation(rotate_share=0.4, zoom=(0.8, 1.4), lighting=0.12),
    ),
    ("pcfnet", "paper"): Recipe(
        epochs=100,
        batch=8,
        backbone_rate=7e-5,
        rate=7e-5,
        weight_decay=0.0,
        schedule=halve_every_20,
        loss=partial(pc_weight_loss, paper=True),
        augmentation=Augmentation(rotate_share=1.0, blur_share=0.5),
    ),
}

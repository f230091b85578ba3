"""One step of training: mixed precision, a batch in chunks, hard-example mining, and the other processes' gradients."""

import math
from contextlib import nullcontext
from copy import deepcopy

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim.swa_utils import get_ema_multi_avg_fn

from edgesod.errors import InputError
from edgesod.models.backbones import Backbone
from edgesod.models.outputs import Supervised
from edgesod.training.losses import LOSSES, iou_loss
from edgesod.training.optimise import make_optimizer, rate_share
from edgesod.training.processes import Group
from edgesod.training.recipes import Recipe


def _narrow_type(choice: str, device: torch.device) -> torch.dtype | None:
    """BF16 needs no loss scaling, so a GPU that has it gets it. On a CPU, casting costs more than it saves."""
    if choice == "auto" and device.type == "cuda":
        choice = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return {"bf16": torch.bfloat16, "fp16": torch.float16}.get(choice)


def batch_loss(output: Supervised, masks: Tensor, recipe: Recipe, epoch: float) -> Tensor:
    """In the recipe's last `hard_share` of the epochs, only the harder half of the images counts."""
    losses = LOSSES[recipe.loss](output, masks, epoch % 1)
    if recipe.iou_weight:
        losses = losses + recipe.iou_weight * iou_loss(output.logits[0].float().sigmoid(), masks)
    if int(epoch) >= round(recipe.epochs * (1 - recipe.hard_share)):
        losses = losses.topk(math.ceil(len(losses) / 2)).values
    return losses.mean()


class Trainer:
    def __init__(self, net: nn.Module, recipe: Recipe, group: Group) -> None:
        self.net = net.to(group.device, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self.recipe, self.group = recipe, group
        backbone = getattr(net, "backbone", nn.Identity())
        parts = [backbone.stem, *backbone.stages] if isinstance(backbone, Backbone) else [backbone]
        frozen = nn.ModuleList(parts[: recipe.frozen]).requires_grad_(False)
        self._as_in_use = nn.ModuleList([backbone, frozen] if recipe.frozen_statistics else frozen)
        #: What is validated and saved: the network, or the running average of its weights.
        self.kept = deepcopy(net) if recipe.average else net
        states = (part.state_dict().values() for part in (self.kept, net))
        self._pairs = [[one for one in state if one.is_floating_point() or one.is_complex()] for state in states]
        self.optimizer = make_optimizer(net, recipe)
        self._dtype = _narrow_type(recipe.mixed_precision, group.device)
        self.scaler = torch.GradScaler(group.device.type, enabled=self._dtype == torch.float16)
        # A loss that is not the network's own may leave a head unused.
        self._shared = DistributedDataParallel(net, find_unused_parameters=True) if group.size > 1 else None

    def begin_epoch(self) -> None:
        self.net.train()
        self._as_in_use.eval()

    def _gradients(self, images: Tensor, masks: Tensor, epoch: float) -> Tensor:
        count = min(math.ceil(len(images) / self.recipe.chunk), len(images) // 2)  # normalisation needs two images
        total = images.new_zeros(())
        for index, (image, mask) in enumerate(zip(images.tensor_split(count), masks.tensor_split(count), strict=True)):
            with self._shared.no_sync() if self._shared and index < count - 1 else nullcontext():
                with torch.autocast(self.group.device.type, self._dtype, enabled=self._dtype is not None):
                    output = (self._shared or self.net)(image)
                loss = batch_loss(output, mask, self.recipe, epoch) * (len(image) / len(images))
                self.scaler.scale(loss).backward()
            total += loss.detach()
        return total

    def step(self, images: Tensor, masks: Tensor, epoch: float) -> float:
        """Learn from one batch, `epoch` (with its fraction) into the run. Returns the mean loss of all processes."""
        for parameters in self.optimizer.param_groups:
            parameters["lr"] = parameters["peak"] * rate_share(self.recipe, epoch)
        self.optimizer.zero_grad()
        loss = self.group.mean(self._gradients(images, masks, epoch))
        self.scaler.unscale_(self.optimizer)
        learnt = [one for parameters in self.optimizer.param_groups for one in parameters["params"]]
        norm = nn.utils.clip_grad_norm_(learnt, self.recipe.clip_norm or math.inf, foreach=True).item()
        # The scaler expects a gradient to overflow now and then, and skips that step.
        for what, value in (("loss", loss), ("gradient", 0 if self.scaler.is_enabled() else norm)):
            if not math.isfinite(value):
                raise InputError(
                    f"The {what} became {value} in epoch {int(epoch) + 1}. What was saved before is intact. "
                    "Start from it with a lower rate, or with --set mixed_precision=off."
                )
        if self.recipe.clip_value:
            nn.utils.clip_grad_value_(learnt, self.recipe.clip_value, foreach=True)
        self.scaler.step(self.optimizer)
        self.scaler.update()
        if self.kept is not self.net:
            get_ema_multi_avg_fn(self.recipe.average)(self._pairs[0], self._pairs[1], 0)
        return loss

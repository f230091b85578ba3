"""Each paper's loss. Masks are N×1×H×W in 0..1, and every loss has one value per image."""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

from edgesod.errors import InputError
from edgesod.models.layers import resize
from edgesod.models.outputs import Supervised

PIXELS = (1, 2, 3)


def _at_each_size(maps: Sequence[Tensor], *targets: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Each map in FP32, with `targets` averaged down to its size."""
    pooled = {targets[0].shape[2]: list(targets)}
    for x in maps:
        if x.shape[2] not in pooled:
            pooled[x.shape[2]] = [F.avg_pool2d(target, target.shape[2] // x.shape[2]) for target in targets]
        yield x.float(), *pooled[x.shape[2]]


def _entropy(logits: Tensor, mask: Tensor, weight: Tensor | None = None) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, mask, weight, reduction="none").mean(PIXELS)


def iou_loss(probability: Tensor, mask: Tensor, weight: Tensor | None = None) -> Tensor:
    """1 − IoU. One pixel of smoothing makes an empty mask reward an empty map."""
    weighted, truth = (probability, mask) if weight is None else (probability * weight, mask * weight)
    overlap = (weighted * mask).sum(PIXELS)
    return 1 - (overlap + 1) / (weighted.sum(PIXELS) + truth.sum(PIXELS) - overlap + 1)


def _bce_iou(logits: Tensor, mask: Tensor, weight: Tensor | None = None) -> Tensor:
    return _entropy(logits, mask, weight) + iou_loss(logits.sigmoid(), mask, weight)


def _total(terms: list[Tensor], decay: float = 1.0) -> Tensor:
    return torch.stack([term * decay**level for level, term in enumerate(terms)]).sum(0)


def surroundings(mask: Tensor) -> Tensor:
    """1 + 5·|mean over 31×31 − mask|: pixels unlike their surroundings count more. The mean is from running sums."""
    total = mask
    for axis, padding in ((2, [0, 0, 16, 15]), (3, [16, 15])):
        sums = F.pad(total, padding).cumsum(axis)
        total = sums.narrow(axis, 31, mask.shape[axis]) - sums.narrow(axis, 0, mask.shape[axis])
    return 1 + 5 * (total / 31**2 - mask).abs()


def boundary(mask: Tensor, inside: int, outside: int) -> Tensor:
    """A band along the objects' outlines, that many pixels to each side."""

    def grow(region: Tensor, pixels: int) -> Tensor:
        for _ in range(pixels):
            padded = F.pad(region, [1] * 4)
            rows = padded[:, :, :-2] | padded[:, :, 1:-1] | padded[:, :, 2:]
            region = rows[..., :-2] | rows[..., 1:-1] | rows[..., 2:]
        return region

    return (grow(mask > 0.5, outside) & grow(mask <= 0.5, inside)).float()


def bce_iou(output: Supervised, mask: Tensor, progress: float) -> Tensor:
    """Cross-entropy plus IoU loss on every map."""
    return _total([_bce_iou(*pair) for pair in _at_each_size(output.logits, mask)])


def pc_weight(output: Supervised, mask: Tensor, progress: float, *, plus_one: bool) -> Tensor:
    """PCFNet's: `bce_iou`, with the two finest maps weighted by ω, the phase congruency stretched to 0..1.

    The paper multiplies prediction and mask by ω, which leaves pixels with ω near 0 unsupervised. With `plus_one`,
    each pixel counts 1 + ω times instead.
    """
    if output.congruency is None:
        raise InputError("The pc_weight losses need PCFNet's phase congruency. Choose another loss.")
    terms = []
    for logits, truth in _at_each_size(output.logits[:2], mask):
        omega = resize(output.congruency.detach().float(), truth.shape[2:])
        omega = omega - omega.amin(PIXELS, keepdim=True)
        omega = omega / (omega.amax(PIXELS, keepdim=True) + 1e-8)
        if plus_one:
            terms.append(_bce_iou(logits, truth, 1 + omega))
        else:
            scaled = logits.sigmoid() * omega, truth * omega
            # The library's cross-entropy aborts on NaN, which the loop should see and report.
            entropy = F.binary_cross_entropy(scaled[0].nan_to_num(), scaled[1].nan_to_num(), reduction="none")
            terms.append(entropy.mean(PIXELS) + iou_loss(*scaled))
    return _total([*terms, bce_iou(Supervised(output.logits[2:]), mask, progress)])


def structure(output: Supervised, mask: Tensor, progress: float) -> Tensor:
    """UDCNet's and DPU-Former's: weighted cross-entropy and IoU, halved from map to map, and Dice on edge maps.

    A last term pushes the prediction away from 0.5, more and more as `progress` through the epoch goes from 0 to 1.
    """
    terms = [
        _entropy(logits, truth, weight) / weight.mean(PIXELS) + iou_loss(logits.sigmoid(), truth, weight)
        for logits, truth, weight in _at_each_size(output.logits, mask, surroundings(mask))
    ]
    doubt = (1 - (2 * output.logits[0].float().sigmoid() - 1).square()).mean(PIXELS)
    total = _total(terms, 0.5) + (1 - math.cos(math.pi * progress)) * doubt
    if not output.edges:
        return total
    dice = [
        1 - (2 * (edges * truth).sum(PIXELS) + 1) / ((edges.square() + truth.square()).sum(PIXELS) + 1)
        for edges, truth in _at_each_size(output.edges, boundary(mask, 2, 1))
    ]
    return total + _total(dice, 0.5) / 2


def class_balanced(output: Supervised, mask: Tensor, progress: float) -> Tensor:
    """DAFNet's: each class is weighted by the other's share of the image; masks count 0.7, and edges 0.3.

    No share counts as less than 1%, or an empty mask would teach nothing.
    """
    terms = []
    for maps, target, importance in ((output.logits, mask, 0.7), (output.edges, boundary(mask, 1, 1), 0.3)):
        share = target.mean(PIXELS, keepdim=True).clamp(0.01, 0.99)
        for logits, truth in _at_each_size(maps, target):
            terms.append(importance * _entropy(logits, truth, torch.lerp(share, 1 - share, truth)))
    return _total(terms)


def surrounding(output: Supervised, mask: Tensor, progress: float) -> Tensor:
    """GCRNet's: cross-entropy weighted by the surroundings, on every map."""
    levels = _at_each_size(output.logits, mask, surroundings(mask))
    return _total([_entropy(logits, truth, weight) / weight.mean(PIXELS) for logits, truth, weight in levels])


LOSSES: dict[str, Callable[[Supervised, Tensor, float], Tensor]] = {
    "bce_iou": bce_iou,
    "pc_weight": partial(pc_weight, plus_one=False),
    "pc_weight_plus_one": partial(pc_weight, plus_one=True),
    "structure": structure,
    "class_balanced": class_balanced,
    "surrounding": surrounding,
}

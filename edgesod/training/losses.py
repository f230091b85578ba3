"""Losses. Masks are N×1×H×W in 0..1."""

import torch
from torch import Tensor
from torch.nn import functional as F

from edgesod.models.layers import resize
from edgesod.models.pcfnet import Supervised

PIXELS = (1, 2, 3)


def _iou_loss(overlap: Tensor, both: Tensor) -> Tensor:
    """1 − IoU from per-image sums. One pixel of smoothing makes an empty mask reward an empty map."""
    return (1 - (overlap + 1) / (both - overlap + 1)).mean()


def bce_iou(logits: Tensor, mask: Tensor, weight: Tensor | None = None) -> Tensor:
    """Cross-entropy plus IoU loss, each pixel counting `weight` times."""
    probability = torch.sigmoid(logits)
    weighted, truth = (probability, mask) if weight is None else (probability * weight, mask * weight)
    entropy = F.binary_cross_entropy_with_logits(logits, mask, weight)
    return entropy + _iou_loss((weighted * mask).sum(PIXELS), weighted.sum(PIXELS) + truth.sum(PIXELS))


def _scaled_bce_iou(logits: Tensor, mask: Tensor, weight: Tensor) -> Tensor:
    """The PCFNet paper's form: prediction and mask are both multiplied by `weight` first."""
    probability, truth = torch.sigmoid(logits) * weight, mask * weight
    entropy = F.binary_cross_entropy(probability, truth)
    return entropy + _iou_loss((probability * truth).sum(PIXELS), (probability + truth).sum(PIXELS))


def pc_weight_loss(output: Supervised, mask: Tensor, *, paper: bool) -> Tensor:
    """Deep supervision in which the two finest maps are weighted by ω, the phase congruency stretched to 0..1.

    The `paper` form leaves pixels with ω near 0 unsupervised. The other weights them by 1 + ω, and scores the
    side maps at the size of S1 to save time.
    """
    total = mask.new_zeros(())
    side_mask = mask if paper else F.adaptive_avg_pool2d(mask, (output.logits[1].shape[2], output.logits[1].shape[3]))
    for level, logits in enumerate(output.logits):
        truth = side_mask if level else mask
        logits = resize(logits, truth.shape[2:], align_corners=paper)
        if level > 1:
            total = total + bce_iou(logits, truth)
            continue
        omega = resize(output.congruency.detach(), truth.shape[2:], align_corners=paper)
        omega = omega - omega.amin(PIXELS, keepdim=True)
        omega = omega / (omega.amax(PIXELS, keepdim=True) + 1e-8)
        total = total + (_scaled_bce_iou(logits, truth, omega) if paper else bce_iou(logits, truth, 1 + omega))
    return total

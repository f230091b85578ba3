"""Blocks that the networks share. Maps are N×C×H×W throughout."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Activation = Callable[[], nn.Module]


def conv(inputs: int, outputs: int, kernel: int, separable: bool = False, bias: bool = True) -> nn.Module:
    """A size-keeping convolution; if `separable`, a normalised depthwise one and then a 1×1."""
    if not separable:
        return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=bias)
    depthwise = nn.Conv2d(inputs, inputs, kernel, padding=kernel // 2, groups=inputs, bias=False)
    return nn.Sequential(depthwise, nn.BatchNorm2d(inputs), nn.Conv2d(inputs, outputs, 1, bias=bias))


def conv_bn(
    inputs: int, outputs: int, kernel: int, activation: Activation | None = nn.ReLU, separable: bool = False
) -> nn.Sequential:
    """`conv`, batch normalisation and, unless it is None, an activation."""
    layers = [conv(inputs, outputs, kernel, separable, bias=False), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Bilinear resizing; a map that already has the size is returned as it is."""
    if tuple(x.shape[-2:]) == tuple(size):
        return x
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=align_corners)


def dynamic_conv(x: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each plane of `x` with its own k×k kernel from `kernels` (N×C×k×k), keeping the size."""
    planes, side = x.shape[0] * x.shape[1], kernels.shape[-1]
    stacked = x.reshape(1, planes, *x.shape[2:])
    return F.conv2d(stacked, kernels.reshape(planes, 1, side, side), padding=side // 2, groups=planes).view_as(x)


class ChannelGate(nn.Module):
    """x · (1 + σ(MLP(summary) + MLP(spatial max of x))), where `summary` (N×C) is the caller's pooling of x."""

    def __init__(self, channels: int, reduction: int) -> None:
        super().__init__()
        hidden = channels // reduction
        self.mlp = nn.Sequential(
            nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False)
        )

    def forward(self, x: Tensor, summary: Tensor) -> Tensor:
        peak = F.adaptive_max_pool2d(x, 1).flatten(1)
        gate = torch.sigmoid(self.mlp(summary) + self.mlp(peak))
        return x * (1 + gate)[:, :, None, None]

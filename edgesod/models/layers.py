"""Convolutions and resizing that the networks share. Maps are N×C×H×W throughout."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

Activation = Callable[[], nn.Module]


def depthwise(channels: int, kernel: int, bias: bool = True, dilation: int = 1) -> nn.Conv2d:
    return nn.Conv2d(channels, channels, kernel, 1, kernel // 2 * dilation, dilation, channels, bias)


def conv(
    inputs: int, outputs: int, kernel: int, separable: bool = False, bias: bool = True, dilation: int = 1
) -> nn.Module:
    """A size-keeping convolution; if `separable`, a normalised depthwise one and then a 1×1."""
    if kernel == 1:
        return nn.Conv2d(inputs, outputs, 1, bias=bias)
    if not separable:
        return nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2 * dilation, dilation=dilation, bias=bias)
    spatial = depthwise(inputs, kernel, False, dilation)
    return nn.Sequential(spatial, nn.BatchNorm2d(inputs), conv(inputs, outputs, 1, bias=bias))


def conv_bn(
    inputs: int,
    outputs: int,
    kernel: int,
    activation: Activation | None = nn.ReLU,
    separable: bool = False,
    dilation: int = 1,
) -> nn.Sequential:
    """`conv`, batch normalisation and, unless it is None, an activation."""
    layers = [conv(inputs, outputs, kernel, separable, False, dilation), nn.BatchNorm2d(outputs)]
    return nn.Sequential(*layers, *([activation()] if activation else []))


def chain(
    inputs: int, *steps: tuple[int, int], light: bool, activation: Activation | None = nn.ReLU, dilation: int = 1
) -> nn.Sequential:
    """A normalised convolution for each (width, kernel) of `steps`, with one activation at the very end.

    Such a chain is linear, so its hidden widths add little. The `light` form goes to the last width at once, and
    then has one more convolution if any step is spatial.
    """
    if light:
        outputs, kernel = steps[-1][0], max(kernel for _, kernel in steps)
        if kernel == 1 or inputs == outputs:
            return conv_bn(inputs, outputs, kernel, activation, dilation=dilation)
        return conv_bn(inputs, outputs, 1) + conv_bn(outputs, outputs, kernel, activation, dilation=dilation)
    layers = nn.Sequential()
    for outputs, kernel in steps:
        layers.extend([conv(inputs, outputs, kernel, dilation=dilation), nn.BatchNorm2d(outputs)])
        inputs = outputs
    return layers.append(activation()) if activation else layers


def resize(x: Tensor, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """Bilinear resizing; a map that already has the size is returned as it is."""
    if tuple(x.shape[-2:]) == tuple(size):
        return x
    return F.interpolate(x, size=tuple(size), mode="bilinear", align_corners=align_corners)


def spatial_max(x: Tensor) -> Tensor:
    """N×C. Pooling remembers where the maximum was, so its gradient is far cheaper than that of `amax`."""
    return F.adaptive_max_pool2d(x, 1).flatten(1)


def for_fft(x: Tensor) -> Tensor:
    """In at least FP32, also under mixed precision, and with each plane in one piece."""
    return x.to(torch.promote_types(x.dtype, torch.float32)).contiguous()


def dynamic_conv(x: Tensor, kernels: Tensor) -> Tensor:
    """Convolve each plane of `x` with its own k×k kernel from `kernels` (N×C×k×k), keeping the size."""
    planes, side = x.shape[0] * x.shape[1], kernels.shape[-1]
    stacked = x.reshape(1, planes, *x.shape[2:])
    return F.conv2d(stacked, kernels.reshape(planes, 1, side, side), padding=side // 2, groups=planes).view_as(x)

"""Resampling as a matrix product for each axis, which any runtime has.

PyTorch's exporter writes pooling over uneven windows as hundreds of nodes, and TensorRT has no antialiasing.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def pool_to(x: Tensor, grid: Sequence[int]) -> Tensor:
    """Adaptive average pooling."""
    (height, width), (rows, columns) = x.shape[-2:], grid
    if rows == columns == 1:
        return x.mean((-2, -1), keepdim=True)
    if height % rows == 0 and width % columns == 0:
        return F.avg_pool2d(x, (height // rows, width // columns))

    def windows(side: int, count: int) -> Tensor:
        cells, pixels = torch.arange(count, device=x.device), torch.arange(side, device=x.device)[:, None]
        inside = ((pixels + 1) * count > cells * side) & (pixels * count < (cells + 1) * side)
        return inside.to(x.dtype) / inside.to(x.dtype).sum(0)

    return windows(height, rows).T @ (x @ windows(width, columns))


def antialiased(
    x: Tensor, size: Sequence[int] | None, corners: bool, factors: Sequence[float] | None, cubic: bool
) -> Tensor:
    """`F.interpolate` with antialiasing, where a kernel grows as wide as the step between new pixels."""

    def shares(axis: int) -> Tensor:
        side, factor = x.shape[2 + axis], factors[axis] if factors else 0
        count = size[axis] if size else int(side * factor)
        step = 1 / factor if factor else side / count
        if corners:
            step = (side - 1) / (count - 1) if count > 1 else 0
        away = (torch.arange(side)[:, None] + 0.5 - (torch.arange(count) + 0.5) * step).abs() / max(step, 1)
        near, far = (1.5 * away - 2.5) * away * away + 1, ((2.5 - 0.5 * away) * away - 4) * away + 2
        weights = torch.where(away < 1, near, far * (away < 2)) if cubic else (1 - away).clamp(min=0)
        return weights / weights.sum(0)

    return shares(0).T @ (x @ shares(1))

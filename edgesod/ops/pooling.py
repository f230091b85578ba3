"""Adaptive average pooling. PyTorch's exporter writes uneven windows as hundreds of nodes."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


def pool_to(x: Tensor, grid: Sequence[int]) -> Tensor:
    """Where the windows are uneven it is two matrix products, which any runtime has."""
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

"""Dense atrous pooling: the context module at the top of UDCNet (in DSE) and of DPU-Former (DASPP)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from edgesod.models.layers import chain, spatial_max


class DenseAtrous(nn.Module):
    """Returns the maps p, b0, b1, …: the pooled input, a 1×1 branch, and a dilated 3×3 branch per dilation.

    Each dilated branch reads all branches before it and, with `reads_input`, the input too.
    """

    def __init__(self, inputs: int, width: int, dilations: Sequence[int], reads_input: bool, light: bool) -> None:
        super().__init__()
        self.reads_input = reads_input
        self.mean, self.peak, self.first = (chain(inputs, (width, 1), light=light) for _ in range(3))
        self.branches = nn.ModuleList(
            chain(inputs * reads_input + width * (1 + i), (width, 3), light=light, dilation=dilation)
            for i, dilation in enumerate(dilations)
        )

    def forward(self, x: Tensor) -> list[Tensor]:
        maps = [self.first(x)]
        for branch in self.branches:
            maps.append(branch(torch.cat([x, *maps] if self.reads_input else maps, 1)))
        pooled = self.mean(x.mean((2, 3), keepdim=True)) + self.peak(spatial_max(x)[:, :, None, None])
        return [pooled.expand_as(maps[0]), *maps]

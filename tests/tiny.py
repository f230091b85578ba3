"""A network small enough to train and export in seconds. Run as a script, this is `edgesod` with it registered."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

from edgesod.models import registry
from edgesod.models.layers import conv_bn, dynamic_conv, resize
from edgesod.training.augment import Augmentation
from edgesod.training.losses import bce_iou
from edgesod.training.recipes import RECIPES, Recipe, warm_then_fade


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.backbone = conv_bn(3, 16, 3)
        self.body = conv_bn(16, 16, 3)
        self.kernel = nn.Linear(16, 9)
        self.head = nn.Conv2d(16, 1, 1)

    def forward(self, image):
        fine = self.backbone(image)
        x = self.body(F.avg_pool2d(fine, 2))
        edges = torch.fft.ifft2(torch.fft.fft2(x.mean(1, keepdim=True)) * torch.linspace(0, 1, x.shape[3])).real
        gate = torch.sigmoid(dynamic_conv(edges, self.kernel(x.mean((2, 3))).view(-1, 1, 3, 3)))
        return self.head(fine + resize(x * gate, fine.shape[2:]))


def build(size, input_size, pretrained_backbone):
    return Tiny()


def register(patch_attribute=setattr, patch_item=dict.__setitem__):
    patch_attribute(registry, "NETWORKS", (*registry.NETWORKS, registry.Network("tiny", "edge", 64, 2)))
    patch_item(sys.modules, "edgesod.models.tiny", sys.modules[__name__])
    patch_item(RECIPES, ("tiny", "edge"), Recipe(20, 4, 2e-2, 2e-2, 0.0, warm_then_fade, bce_iou, Augmentation()))


if __name__ == "__main__":
    from edgesod.cli import main

    register()
    main()

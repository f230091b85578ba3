"""A network small enough to train and export in seconds. Run as a script, this is `edgesod` with it registered."""

import sys

import torch
from torch import nn
from torch.nn import functional as F

from edgesod.data.preprocess import Preprocessing
from edgesod.models import registry
from edgesod.models.layers import conv_bn, dynamic_conv, resize
from edgesod.models.outputs import Supervised
from edgesod.training.recipes import TABLES

RECIPE = {"loss": "bce_iou", "epochs": 20, "batch": 4, "rate": 2e-2, "backbone_rate": 2e-2, "weight_decay": 0}
RECIPE |= {"rotate_share": 0, "zoom": (1, 1), "lighting": 0}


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
        edges = torch.fft.ifft2(torch.fft.fft2(x.float().mean(1, keepdim=True)) * torch.linspace(0, 1, x.shape[3])).real
        gate = torch.sigmoid(dynamic_conv(edges, self.kernel(x.mean((2, 3))).view(-1, 1, 3, 3)))
        logits = self.head(fine + resize(x * gate, fine.shape[2:]))
        return Supervised([logits]) if self.training else logits


def build(size, input_size, pretrained_backbone):
    return Tiny()


def register(patch_attribute=setattr, patch_item=dict.__setitem__):
    network = registry.Network("tiny", "edge", Preprocessing(64, 64), 2)
    patch_attribute(registry, "NETWORKS", (*registry.NETWORKS, network))
    patch_item(sys.modules, "edgesod.models.tiny", sys.modules[__name__])
    patch_item(TABLES["edge"], "tiny", RECIPE)


if __name__ == "__main__":
    from edgesod.cli import main

    register()
    main()

"""Networks as a researcher might write them. They know nothing of edgesod."""

import torch
from torch import nn


class GlobalFilter(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(16, 16, 9, dtype=torch.cfloat))

    def forward(self, x):
        return torch.fft.irfft2(torch.fft.rfft2(x, norm="ortho") * self.weight, norm="ortho")


class Net(nn.Module):
    def __init__(self, middle=GlobalFilter):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU())
        self.middle, self.head = middle(), nn.Conv2d(16, 1, 3, padding=1)

    def forward(self, image):
        x = self.stem(image)
        logits = self.head(x + self.middle(x))
        return {"masks": [logits, logits.sigmoid()[:, 0]], "features": x}


class Branching(nn.Module):
    def forward(self, x):
        return x if x.mean() > 0 else -x


class Inverting(nn.Module):
    def forward(self, x):
        return torch.linalg.inv(torch.fft.fft2(x) + 9 * torch.eye(16)).real


class Special(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


class TwoFaced(nn.Module):
    def forward(self, x):
        return x * (2 if torch.compiler.is_exporting() else 3)

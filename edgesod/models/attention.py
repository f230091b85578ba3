"""Gates and attention that several networks share."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from edgesod.models.layers import conv, spatial_max


def bottleneck_mlp(channels: int, reduction: int) -> nn.Sequential:
    hidden = channels // reduction
    return nn.Sequential(nn.Linear(channels, hidden, bias=False), nn.ReLU(), nn.Linear(hidden, channels, bias=False))


class SpatialGate(nn.Module):
    """x · σ(one plane computed from x). The light form reduces the channels with a 1×1 convolution."""

    def __init__(self, channels: int, hidden: int, light: bool) -> None:
        super().__init__()
        self.score = nn.Sequential(conv(channels, hidden, 1 if light else 3), nn.ReLU(), conv(hidden, 1, 3))

    def forward(self, x: Tensor) -> Tensor:
        return x * torch.sigmoid(self.score(x))


class JointAttention(nn.Module):
    """x + spatial gate(channel gate(x)). The channel gate filters mean + max along the channels, with three taps."""

    def __init__(self, channels: int, hidden: int, light: bool) -> None:
        super().__init__()
        self.taps = nn.Conv1d(1, 1, 3, padding=1, bias=False)
        self.spatial = SpatialGate(channels, hidden, light)

    def forward(self, x: Tensor) -> Tensor:
        gate = torch.sigmoid(self.taps((x.mean((2, 3)) + spatial_max(x)).unsqueeze(1)))
        return x + self.spatial(x * gate.reshape(*x.shape[:2], 1, 1))


def split_heads(x: Tensor, heads: int) -> Tensor:
    """N×C×H×W as N×heads×(C / heads)×HW."""
    return x.reshape(x.shape[0], heads, x.shape[1] // heads, -1)


class ChannelAttention(nn.Module):
    """Attention among the d channels of each head: softmax(τ · cosine similarity over positions), N×heads×d×d."""

    def __init__(self, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.temperature = nn.Parameter(torch.ones(heads, 1, 1))

    def forward(self, query: Tensor, key: Tensor) -> Tensor:
        query, key = (F.normalize(split_heads(x, self.heads), dim=-1) for x in (query, key))
        return torch.softmax(query @ key.mT * self.temperature, -1)


def mix_channels(attention: Tensor, value: Tensor) -> Tensor:
    """Apply the result of `ChannelAttention` to a map."""
    return (attention @ split_heads(value, attention.shape[1])).reshape(value.shape)


def attend(query: Tensor, key: Tensor, value: Tensor, heads: int = 1, scale: float = 1.0) -> Tensor:
    """Attention among positions, on maps. The result has the size of `query` and the channels of `value`."""
    tokens = [split_heads(x, heads).mT.contiguous() for x in (query, key, value)]
    mixed = F.scaled_dot_product_attention(tokens[0], tokens[1], tokens[2], scale=scale)
    return mixed.transpose(1, 2).reshape(query.shape[0], *query.shape[2:], -1).permute(0, 3, 1, 2)

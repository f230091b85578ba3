"""`edgesod models`: each network's cost, counted now, and its shipped weights' recorded accuracy."""

from typing import Any

import torch
from torch.utils.flop_counter import FlopCounterMode

from edgesod.models.checkpoint import Checkpoint
from edgesod.models.factory import assemble
from edgesod.models.registry import NETWORKS, Network


def _describe(network: Network) -> dict[str, Any]:
    shipped = Checkpoint.read(network.shipped_weights) if network.shipped_weights.exists() else None
    with torch.device("meta"), FlopCounterMode(display=False) as counter:
        net, default = assemble(network, None)
        preprocessing = shipped.preprocessing if shipped else default
        net.eval()(torch.empty(1, 3, *preprocessing.size))
    return {
        "name": network.name,
        "size": network.size,
        "parameters": sum(parameter.numel() for parameter in net.parameters()),
        "macs": counter.get_total_flops() // 2,
        "input_size": preprocessing.height,
        "mean": list(preprocessing.mean),
        "std": list(preprocessing.std),
        "options": {key: list(values) for key, values in network.choices.items()},
        "trained": shipped is not None,
        "accuracy": shipped.notes["test"] if shipped else None,
    }


def list_models() -> list[dict[str, Any]]:
    """MACs are those of convolutions and matrix products for one image. FFTs are not counted."""
    return [_describe(network) for network in NETWORKS]

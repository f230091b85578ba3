"""What a run needs in order to go on after a kill, in one file that is replaced whole after each epoch."""

from pathlib import Path
from typing import Any

import torch
from torch import nn

from edgesod.files import write_whole
from edgesod.models.checkpoint import weights_of
from edgesod.tensorfile import Arrays, pack_arrays, read_arrays

KIND, FORMAT_VERSION = "training-state", 1


def save_state(path: Path, header: dict[str, Any], net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    arrays = {f"net/{name}": array for name, array in weights_of(net).items()}
    for index, slots in optimizer.state_dict()["state"].items():
        arrays |= {f"optimizer/{index}/{slot}": tensor.cpu().numpy() for slot, tensor in slots.items()}
    write_whole(path, pack_arrays(KIND, FORMAT_VERSION, header, arrays))


def read_state(path: Path) -> tuple[dict[str, Any], Arrays]:
    return read_arrays(path, KIND, FORMAT_VERSION)


def restore_state(arrays: Arrays, net: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    net.load_state_dict({name: torch.tensor(arrays[f"net/{name}"]) for name in net.state_dict()})
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    slots: dict[int, dict[str, torch.Tensor]] = {}
    for key, array in arrays.items():
        if key.startswith("optimizer/"):
            _, index, slot = key.split("/")
            tensor = torch.tensor(array)
            # The fused optimizer walks raw memory, so each moment needs its parameter's layout.
            laid_out = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
            slots.setdefault(int(index), {})[slot] = laid_out
    optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})

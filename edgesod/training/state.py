"""What a run needs in order to go on after a kill, in one file that is replaced whole after each epoch."""

from pathlib import Path
from typing import Any

import torch

from edgesod.files import write_whole
from edgesod.models.checkpoint import weights_of
from edgesod.tensorfile import Arrays, pack_arrays, read_arrays
from edgesod.training.trainer import Trainer

KIND, FORMAT_VERSION = "training-state", 1

State = tuple[dict[str, Any], Arrays]


def save_state(path: Path, header: dict[str, Any], trainer: Trainer) -> None:
    arrays = {f"net/{name}": array for name, array in weights_of(trainer.net).items()}
    for index, slots in trainer.optimizer.state_dict()["state"].items():
        arrays |= {f"optimizer/{index}/{slot}": torch.as_tensor(x).cpu().numpy() for slot, x in slots.items()}
    if trainer.kept is not trainer.net:
        arrays |= {f"average/{name}": array for name, array in weights_of(trainer.kept).items()}
    write_whole(path, pack_arrays(KIND, FORMAT_VERSION, header | {"scaler": trainer.scaler.state_dict()}, arrays))


def read_state(path: Path) -> State:
    return read_arrays(path, KIND, FORMAT_VERSION)


def restore_state(state: State, trainer: Trainer) -> None:
    (header, arrays), net, optimizer = state, trainer.net, trainer.optimizer
    net.load_state_dict({name: torch.tensor(arrays[f"net/{name}"]) for name in net.state_dict()})
    if trainer.kept is not net:
        trainer.kept.load_state_dict({name: torch.tensor(arrays[f"average/{name}"]) for name in net.state_dict()})
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    slots: dict[int, dict[str, torch.Tensor]] = {}
    for key, array in arrays.items():
        if key.startswith("optimizer/"):
            _, index, slot = key.split("/")
            tensor = torch.tensor(array)
            # The fused optimizer walks raw memory, so each moment needs its parameter's layout.
            laid_out = torch.empty_like(parameters[int(index)]).copy_(tensor) if tensor.ndim else tensor
            slots.setdefault(int(index), {})[slot] = laid_out
    with torch.optim.preserve_state_dtype_on_load():
        optimizer.load_state_dict(optimizer.state_dict() | {"state": slots})
    if header["scaler"]:
        trainer.scaler.load_state_dict(header["scaler"])

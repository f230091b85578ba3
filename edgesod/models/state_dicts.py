"""Reading weights that other programs saved."""

import re
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors.torch import load
from torch import Tensor

from edgesod.errors import InputError
from edgesod.tensorfile import Arrays, is_safetensors

State = dict[str, Tensor]

#: Where training scripts put the weights, beside the optimizer's state.
WRAPPERS = ("state_dict", "model_state_dict", "model", "net")


def read_state(path: Path) -> State:
    """Without the prefixes that DataParallel and torch.compile add."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    try:
        with warnings.catch_warnings(), path.open("rb") as file:  # given a path, torch goes by its suffix
            warnings.simplefilter("ignore")
            stored = load(file.read()) if is_safetensors(path) else torch.load(file, "cpu", weights_only=True)
    except Exception as error:  # the unpickler fails on damaged bytes with nearly any type
        raise InputError(
            f"{path} is neither an edgesod checkpoint nor a whole PyTorch state dict. If it holds a pickled model, "
            "save its state_dict() instead: code in a file is never run."
        ) from error
    if isinstance(stored, Mapping):
        stored = next((stored[key] for key in WRAPPERS if isinstance(stored.get(key), Mapping)), stored)
    if not isinstance(stored, Mapping) or not all(isinstance(tensor, Tensor) for tensor in stored.values()):
        raise InputError(f"{path} holds something other than a state dict, which maps names to tensors.")
    return {re.sub(r"^(module\.|_orig_mod\.)+", "", str(key)): value for key, value in stored.items()}


def as_arrays(state: Mapping[str, Tensor]) -> Arrays:
    """Copies, on the CPU."""
    tensors = {key: tensor.detach().cpu().resolve_conj() for key, tensor in state.items()}
    return {key: (t.float() if t.dtype == torch.bfloat16 else t).numpy().copy() for key, t in tensors.items()}

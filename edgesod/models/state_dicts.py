"""Reading weights that other programs saved."""

import pickle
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
#: How a file starts that PyTorch saved before 1.6. It reads those only by running the code in them.
OLD_FORMAT = pickle.dumps(torch.serialization.MAGIC_NUMBER, protocol=2)


def read_state(path: Path) -> State:
    """Without the prefixes that DataParallel and torch.compile add."""
    if not path.is_file():
        raise InputError(f"There is no file at {path}.")
    with path.open("rb") as file:
        if file.read(len(OLD_FORMAT)) == OLD_FORMAT:
            raise InputError(
                f"{path} has the format of PyTorch before 1.6, which cannot be read without running any code in it. "
                "If you trust it, convert it: torch.save(torch.load(OLD, 'cpu', weights_only=False), NEW)"
            )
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

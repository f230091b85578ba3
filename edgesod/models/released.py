"""Reading a state dict that the authors' code saved. It is a pickle, so only tensors are taken from it."""

import re
from pathlib import Path

import torch
from torch import nn

from edgesod.errors import InputError, some
from edgesod.models.registry import COUNTER, Network, find_network
from edgesod.models.released_names import RELEASES, Release
from edgesod.models.state_dicts import State, as_arrays, read_state
from edgesod.tensorfile import Arrays


def _read(path: Path) -> State:
    return {key: tensor for key, tensor in read_state(path).items() if COUNTER not in key}


def _identify(state: State, model: str | None, path: Path) -> Network:
    found = (name for name, release in RELEASES.items() if any(key.startswith(release.marker) for key in state))
    if (name := next(found, model)) not in RELEASES:
        raise InputError(f"{path} is a state dict, but not of a released network: {', '.join(RELEASES)}.")
    options = {}
    if name == "udcnet" and "up.2.weight" in state:
        transformer = any(key.startswith("shared_encoder.patch_embed1.") for key in state)
        options = {"width": str(len(state["up.2.weight"])), "backbone": "pvtv2" if transformer else "resnet50"}
    return find_network(name, "paper", options)


def _translate(state: State, wanted: State, release: Release, problem: str, allow_extra: bool = False) -> State:
    """The tensors of `state` under the names and in the shapes of `wanted`."""
    ours = {release.name(key): key for key in wanted if COUNTER not in key}
    found, expected = ([key for key in keys if re.match(release.by_order, key)] for keys in (state, ours))
    in_order = dict(zip(found, expected, strict=True)) if len(found) == len(expected) else {}
    state = {in_order.get(key, key): tensor for key, tensor in state.items() if not re.match(release.unused, key)}

    def fits(key: str) -> bool:  # a linear layer's matrix is a 1×1 kernel here
        return wanted[ours[key]].shape in (state[key].shape, (*state[key].shape, 1, 1))

    faults = {
        "Missing": [key for key in ours if key not in state],
        "Extra": [key for key in state if key not in ours and not allow_extra],
        "Of another shape": [key for key in ours if key in state and not fits(key)],
    }
    if any(faults.values()):
        raise InputError(" ".join([problem, *(f"{fault}: {some(keys)}." for fault, keys in faults.items() if keys)]))
    counters = {key: torch.tensor(0) for key in wanted if COUNTER in key}
    return counters | {own: state[key].detach().reshape(wanted[own].shape) for key, own in ours.items()}


def read_released(path: Path, model: str | None) -> tuple[Network, Arrays]:
    """The network that a file is for, told by its keys, and its tensors under our names."""
    state = _read(path)
    network = _identify(state, model, path)
    with torch.device("meta"):
        wanted = network.build(network.preprocessing.size).state_dict()
    tensors = _translate(state, wanted, RELEASES[network.name], f"{path} does not fit {network}.")
    return network, as_arrays(tensors)


def load_released_backbone(net: nn.Module, network: Network, path: Path) -> None:
    """Start from the authors' pretrained encoder, a file whose keys lack the encoder's prefix and may be too many."""
    if network.size != "paper" or network.name not in ("udcnet", "dpuformer"):
        raise InputError(
            f"For {network}, --backbone-weights takes a checkpoint that edgesod wrote, and {path} is none."
        )
    state = {f"shared_encoder.{key.removeprefix('shared_encoder.')}": value for key, value in _read(path).items()}
    wanted = {key: tensor for key, tensor in net.state_dict().items() if key.startswith("backbone.")}
    problem = f"{path} does not fit the backbone of {network}."
    net.load_state_dict(_translate(state, wanted, RELEASES[network.name], problem, allow_extra=True), strict=False)

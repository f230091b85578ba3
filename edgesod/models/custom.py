"""A user's own network, unmodified. A hook on its output gives it the interface of ours."""

import sys
from collections.abc import Callable, Mapping, Sequence
from copy import deepcopy
from functools import partial
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from edgesod.errors import InputError
from edgesod.models.layers import resize
from edgesod.models.outputs import Supervised

EPSILON = 1e-6


def import_factory(name: str) -> Callable[[], object]:
    """`package.module:factory`, from the working directory or what is installed."""
    module, _, attribute = name.partition(":")
    if (here := str(Path.cwd())) not in sys.path:
        sys.path.append(here)
    try:
        return attrgetter(attribute)(import_module(module))
    except Exception as error:  # a user's module may raise anything
        raise InputError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def _pick(result: Any, path: str) -> Tensor:
    """Follow `path`, such as "1" or "masks.0". Where it ends on several outputs, take the first."""
    steps = path.split(".") if path else []
    while steps or not isinstance(result, Tensor):
        named = result._asdict() if hasattr(result, "_asdict") else result
        choices = {str(key): value for key, value in named.items()} if isinstance(named, Mapping) else {}
        if isinstance(result, Sequence) and not isinstance(result, str):
            choices = {str(i): result[i] for i in (*range(len(result)), *range(-len(result), 0))} | choices
        key = steps.pop(0) if steps else next(iter(choices), "0")
        if key not in choices:
            known = ", ".join(key for key in choices if not key.startswith("-")) or "none"
            raise InputError(f"The network's {type(result).__name__} has no output {key!r}. Known: {known}.")
        result = choices[key]
    return result


def _adapt(options: Mapping[str, str], net: nn.Module, inputs: tuple[Tensor], result: Any) -> Tensor | Supervised:
    x, image = _pick(result, options.get("output", "")), inputs[0]
    x = x[:, None] if x.ndim == 3 else x
    if x.ndim != 4 or x.shape[:2] != (len(image), 1) or not x.is_floating_point():
        raise InputError(
            f"The prediction must be a real map, N×1×H×W, and is {x.dtype} of shape {tuple(x.shape)}. "
            "Choose another with --output."
        )
    if "probabilities" in options:
        if not torch.compiler.is_exporting() and (x.min() < -0.01 or x.max() > 1.01):
            raise InputError(f"The prediction runs from {x.min():.3g} to {x.max():.3g}. Drop --probabilities.")
        x = x.float().clamp(EPSILON, 1 - EPSILON)
        x = x.log() - (1 - x).log()
    x = resize(x, image.shape[2:])
    return Supervised([x]) if net.training else x


def build_custom(name: str, module: nn.Module | None, options: Mapping[str, str]) -> nn.Module:
    """From a copy of `module`, or else from the factory that `name` names."""
    factory = partial(deepcopy, module) if module is not None else import_factory(name)
    try:
        net = deepcopy(factory) if isinstance(factory, nn.Module) else factory()
    except Exception as error:
        raise InputError(f"Cannot make a new {name}: {type(error).__name__}: {error}") from error
    if not isinstance(net, nn.Module):
        raise InputError(f"{name}() must return a torch.nn.Module, not {type(net).__name__}.")
    net = net.module if isinstance(net, nn.DataParallel) else net
    net.register_forward_hook(partial(_adapt, options))
    return net.cpu().float()

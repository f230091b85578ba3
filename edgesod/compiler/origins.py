"""Where in a user's code something came from, for a message."""

import re
import traceback
from pathlib import Path

import torch
from torch import fx

_LIBRARIES = tuple(str(Path(file).parent) for file in (torch.__file__, __file__))
_FRAME = re.compile(r'File "(.+)", line (\d+), in .*\n(?: {4}(.*))?')


def source_line(trace: str) -> str:
    """The last frame of a formatted traceback that is neither PyTorch's nor the compiler's."""
    frames = [frame for frame in _FRAME.findall(trace) if not frame[0].startswith(_LIBRARIES)]
    return " ({}, line {}: {})".format(*frames[-1]) if frames else ""


def origin(node: fx.Node) -> str:
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), [""])[0].removeprefix("net").lstrip(".")
    return (f"module {path}" if path else "the top module") + source_line(node.meta.get("stack_trace") or "")


def origin_of_error(error: BaseException, top: torch.nn.Module) -> str:
    """The innermost module of `top` whose method was running when `error` was raised."""
    paths = {id(module): path.removeprefix("net").lstrip(".") for path, module in top.named_modules()}
    owners = [id(frame.f_locals.get("self")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    path = next((paths[owner] for owner in reversed(owners) if owner in paths), "")
    return (f"module {path}" if path else "the top module") + source_line(
        "".join(traceback.format_tb(error.__traceback__))
    )


def first_line(error: BaseException) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)[:300]

"""A bundle's CPU graphs as ONNX Runtime rewrites them, stored because the rewriting is most of a start.

What it writes suits only its own build and kind of CPU. Anywhere else, the bundle's own graphs are opened.
"""

from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from edgesod.bundle import CPU_GRAPH, CPU_STEPS, Bundle
from edgesod.files import file_sha256, sha256, write_whole
from edgesod.runtime.helper import beside
from edgesod.runtime.machine import describe_device
from edgesod.runtime.onnx_backend import optimise
from edgesod.runtime.stepped import pack_steps, unpack_steps


def _folder(bundle: Bundle, name: str) -> Path:
    # A virtual machine can hide some of a chip's instructions.
    instructions = np.show_config("dicts").get("SIMD Extensions")
    tied_to = describe_device(1), instructions, onnxruntime.get_build_info(), bundle.require(name)["sha256"]
    return bundle.device_folder("prepared") / sha256(repr(tied_to).encode())[:16]


def _store(bundle: Bundle, name: str, content: bytes) -> None:
    """The file is named by its hash, so a damaged one is never opened."""
    write_whole(path := _folder(bundle, name) / sha256(content), content)
    for earlier in set(path.parent.glob("[!.]*")) - {path}:
        earlier.unlink()


def prepare(bundle: Bundle) -> None:
    _store(bundle, CPU_GRAPH, optimise(bundle.read(CPU_GRAPH)))
    if CPU_STEPS in bundle.manifest["files"]:
        steps = unpack_steps(bundle.read(CPU_STEPS))
        _store(bundle, CPU_STEPS, pack_steps([list(map(optimise, step)) for step in steps]))


def find_prepared(bundle: Bundle, name: str) -> Path | bytes:
    """This machine's form of a file if there is one, and else the file's content. A damaged bundle is refused."""
    own = beside(partial(bundle.check, name))
    stored = next((path for path in _folder(bundle, name).glob("[!.]*") if file_sha256(path) == path.name), None)
    checked = own()
    return stored or checked.read_bytes()

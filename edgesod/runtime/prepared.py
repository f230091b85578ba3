"""A bundle's CPU graph as it runs on one machine: as machine code, or else as ONNX Runtime rewrites it.

Either suits only its own kind of CPU. Machine code can do anything, so it is signed with a key in the user's cache,
and a bundle from someone else never runs code of theirs.
"""

import hmac
import os
import secrets
import tempfile
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

from edgesod.bundle import CPU_GRAPH, PLAIN_GRAPH, Bundle
from edgesod.files import cache_folder, file_sha256, sha256, write_whole
from edgesod.runtime.executable import VERSION, Bytes, Executable, aligned, this_cpu
from edgesod.runtime.helper import beside
from edgesod.runtime.machine import describe_device
from edgesod.runtime.onnx_backend import optimise

KEY_BYTES = 32
GRAPHS, RECEIPT = (CPU_GRAPH, PLAIN_GRAPH), "checked"


def _folder(bundle: Bundle, name: str, *tied_to: object) -> Path:
    return bundle.device_folder("prepared") / sha256(repr((*tied_to, bundle.require(name)["sha256"])).encode())[:16]


def _graph_folder(bundle: Bundle) -> Path:
    # A virtual machine can hide some of a chip's instructions.
    instructions = np.show_config("dicts").get("SIMD Extensions")
    return _folder(bundle, CPU_GRAPH, describe_device(1), instructions, onnxruntime.get_build_info())


def _code_folder(bundle: Bundle) -> Path:
    return _folder(bundle, PLAIN_GRAPH, VERSION, this_cpu())


def _stored(folder: Path) -> list[Path]:
    return list(folder.glob("[!.]*"))


def signing_key(create: bool = False) -> bytes:
    path = cache_folder() / "signing-key"
    if create and not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, buffering=0) as private, suppress(FileExistsError):
            private.write(secrets.token_bytes(KEY_BYTES))
            os.fsync(private.fileno())
            os.link(private.name, path)  # of two exports at once, the first one's stays
    if len(key := path.read_bytes()) != KEY_BYTES:
        raise OSError("delete the damaged signing-key in edgesod's cache")
    return key


def _signature(folder: Path, content: Bytes, fill: Callable[[int, Bytes], None] | None = None) -> str:
    """The folder's name is part of it, so code serves only the graph and the CPU that it was made for.

    Two threads hash a half each, once `fill` has read that from its offset.
    """
    key, middle = signing_key(), len(content) // 2

    def digest(start: int, end: int) -> str:
        if fill:
            fill(start, content[start:end])
        return sha256(content[start:end].data)

    second = beside(partial(digest, middle, len(content)))
    return hmac.new(key, (folder.name + digest(0, middle) + second()).encode(), "sha256").hexdigest()


def _read(path: Path, start: int, part: Bytes) -> None:
    with path.open("rb") as file:
        file.seek(start)
        file.readinto(part.data)


def _receipt(bundle: Bundle) -> bytes:
    """What tells the two graphs' files from any copy or later state of them."""
    states = ((bundle.require(name)["sha256"], (bundle.path / name).stat()) for name in GRAPHS)
    return repr([(digest, own.st_size, own.st_ino, own.st_ctime_ns) for digest, own in states]).encode()


def _check_graphs(bundle: Bundle) -> None:
    """Machine code reads neither, so they are not hashed again while nothing has touched them."""
    with suppress(OSError):
        if (bundle.device_folder("prepared") / RECEIPT).read_bytes() == _receipt(bundle):
            return
    for name in GRAPHS:
        bundle.check(name)


def _store(path: Path, content: bytes) -> None:
    """The file is named by its hash or signature, so a damaged one is never opened."""
    write_whole(path, content)
    for earlier in set(_stored(path.parent)) - {path}:
        earlier.unlink()


def prepare(bundle: Bundle, code: Executable | None) -> None:
    """Store the code if there is any, and else ONNX Runtime's form of the graph."""
    if code:
        folder, content = _code_folder(bundle), code.to_bytes()
        signing_key(create=True)
        _store(folder / _signature(folder, np.frombuffer(content, np.uint8)), content)
        receipt = _receipt(bundle)
        _check_graphs(bundle)
        write_whole(folder.with_name(RECEIPT), receipt)
    else:
        content = optimise(bundle.read(CPU_GRAPH))
        _store(_graph_folder(bundle) / sha256(content), content)


def find_code(bundle: Bundle) -> Executable | None:
    """What this user compiled for this kind of CPU, if anything. A damaged bundle is refused."""
    if PLAIN_GRAPH not in bundle.manifest["files"]:
        return None
    checked, code = beside(partial(_check_graphs, bundle)), None
    for path in _stored(folder := _code_folder(bundle)):
        with suppress(OSError):
            if _signature(folder, content := aligned(path.stat().st_size), partial(_read, path)) == path.name:
                code = Executable.from_bytes(content)
    checked()
    return code


def find_graph(bundle: Bundle) -> Path | bytes:
    """This machine's form of the graph if there is one, and else its content. A damaged bundle is refused."""
    own = beside(partial(bundle.check, CPU_GRAPH))
    stored = next((path for path in _stored(_graph_folder(bundle)) if file_sha256(path) == path.name), None)
    checked = own()
    return stored or checked.read_bytes()

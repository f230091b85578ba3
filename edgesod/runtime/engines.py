"""A bundle's engines, one per device. TensorRT's own errors for a foreign engine are obscure, so we check first."""

import json
import shlex
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from edgesod.bundle import CPU_GRAPH, DEVICES, NATIVE_GRAPH, PLUGIN_GRAPH, Bundle
from edgesod.errors import InputError, require_known
from edgesod.files import check_format, format_header, sha256, write_json, write_whole
from edgesod.progress import log
from edgesod.runtime import jetson
from edgesod.runtime.cuda import describe_gpu
from edgesod.runtime.plugins import library_path
from edgesod.runtime.tensorrt_backend import TensorRTBackend, import_tensorrt, load_plugins

KIND, FORMAT_VERSION, RECORD = "engine", 1, "engine.json"
BACKENDS = ("cpu", "tensorrt")
GRAPHS = {"plugins": PLUGIN_GRAPH, "native": NATIVE_GRAPH}


@dataclass(frozen=True)
class Host:
    """What an engine is tied to. Every Orin module calls its GPU "Orin", so `gpu` also counts its multiprocessors."""

    tensorrt: str
    gpu: str
    capability: str

    @classmethod
    def here(cls) -> "Host":
        version, gpu = import_tensorrt().__version__, describe_gpu()
        return cls(version, f"{gpu['name']} with {gpu['multiprocessors']} SMs", gpu["capability"])

    @property
    def library(self) -> Path:
        return library_path(self.tensorrt, self.capability)


def save_engine(bundle: Bundle, host: Host, ops: str, engine: bytes, trials: dict[str, Any]) -> Path:
    """The record goes last, and names the engine by its hash, so a kill leaves the earlier pair whole."""
    folder, digest = bundle.device_folder(host.gpu), sha256(engine)
    write_whole(path := folder / f"{ops}-{digest[:8]}.engine", engine)
    graph = bundle.manifest["files"][GRAPHS[ops]]["sha256"]
    record = {**vars(host), "ops": ops, "graph": graph, "sha256": digest, "trials": trials}
    write_json(folder / RECORD, format_header(KIND, FORMAT_VERSION) | record)
    for kind in GRAPHS:
        for earlier in set(folder.glob(f"{kind}-{'[0-9a-f]' * 8}.engine")) - {path}:
            earlier.unlink()
    return path


def _built_for(bundle: Bundle) -> list[str]:
    return sorted(path.parent.name for path in bundle.path.glob(f"{DEVICES}/*/{RECORD}"))


def open_engine(bundle: Bundle) -> TensorRTBackend:
    bundle.require(NATIVE_GRAPH)
    host = Host.here()
    folder, fix = bundle.device_folder(host.gpu), f"Run: edgesod build {shlex.quote(str(bundle.path))}"
    if not (folder / RECORD).is_file():
        others = f", only for {', '.join(built)}" if (built := _built_for(bundle)) else ""
        raise InputError(f"{bundle.path} has no engine for this {host.gpu}{others}. {fix} (or pass --backend cpu)")
    try:
        record = json.loads((folder / RECORD).read_bytes())
        check_format(record, KIND, FORMAT_VERSION, folder / RECORD)
        built_on, ops, digest = (
            Host(record["tensorrt"], record["gpu"], record["capability"]),
            record["ops"],
            record["sha256"],
        )
        same_graph = record["graph"] == bundle.manifest["files"][GRAPHS[ops]]["sha256"]
    except (json.JSONDecodeError, UnicodeDecodeError, KeyError) as error:
        raise InputError(f"{folder / RECORD} is damaged. {fix}") from error
    if built_on != host:
        then, now = ("TensorRT {tensorrt} on {gpu} ({capability})".format(**vars(one)) for one in (built_on, host))
        raise InputError(f"The engine was built with {then}, and this is {now}. {fix}")
    if not same_graph:
        raise InputError(f"The engine was built from another graph than this bundle's. {fix}")
    path = folder / f"{ops}-{digest[:8]}.engine"
    if not path.is_file() or sha256(engine := path.read_bytes()) != digest:
        raise InputError(f"{path} is missing, truncated or changed. {fix}")
    if ops == "plugins":
        if not host.library.is_file():
            raise InputError(f"The plugin library {host.library} is missing. {fix}")
        load_plugins(import_tensorrt(), host.library)
    return TensorRTBackend(engine)


def choose_backend(bundle: Bundle, backend: str | None) -> str:
    """TensorRT on a Jetson, and wherever it is installed and the bundle has an engine."""
    if backend is not None:
        require_known("backend", backend, BACKENDS)
        return backend
    files, built = bundle.manifest["files"], _built_for(bundle)
    if NATIVE_GRAPH in files and jetson.release() is not None:
        return "tensorrt"
    if (built or CPU_GRAPH not in files) and find_spec("tensorrt"):
        return "tensorrt"
    if built:
        log.warning(
            f"Running on the CPU: the bundle has an engine for {', '.join(built)}, but TensorRT is not installed."
        )
    return "cpu"

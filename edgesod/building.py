"""`edgesod build`: what a bundle needs to run at its best on this machine."""

from importlib.util import find_spec
from typing import Any

from edgesod.board.build import build_engine
from edgesod.bundle import CPU_GRAPH, PLAIN_GRAPH, Bundle, open_bundle
from edgesod.errors import InputError, require_known
from edgesod.files import PathLike
from edgesod.runtime.engines import BACKENDS
from edgesod.runtime.executable import Executable, describe_route
from edgesod.runtime.machine import describe_device
from edgesod.runtime.onnx_backend import OnnxBackend
from edgesod.runtime.prepared import prepare


def _machine_code(bundle: Bundle) -> Executable | str:
    graph = bundle.read(CPU_GRAPH)
    if not (find_spec("onnx_ir") and find_spec("llvmlite")):
        return "machine code needs a full install of edgesod"
    if PLAIN_GRAPH not in bundle.manifest["files"]:
        return f"the bundle has no {PLAIN_GRAPH}"
    import onnx_ir as ir

    from edgesod.native.trial import try_machine_code

    return try_machine_code(ir.load(bundle.check(PLAIN_GRAPH)), OnnxBackend(graph, 1), bundle.preprocessing)


def build(bundle: PathLike, ops: str | None = None, backend: str = "tensorrt") -> dict[str, Any]:
    """Build for this GPU, into the bundle's devices/ folder. `ops`, "plugins" or "native", tries only that graph.

    Raises `DeviceError` if no engine is right. An earlier engine then stays as it was.
    `backend="cpu"` compiles machine code for this CPU instead, or else prepares ONNX Runtime's graph to open sooner.
    """
    opened = open_bundle(bundle)
    require_known("backend", backend, BACKENDS)
    if backend != "cpu":
        return build_engine(opened, ops)
    if ops is not None:
        raise InputError("--ops chooses among TensorRT's graphs. Leave it out with --backend cpu.")
    code = _machine_code(opened)
    prepare(opened, None if isinstance(code, str) else code)
    return {"model": str(opened), "device": describe_device(), "route": describe_route(code)}

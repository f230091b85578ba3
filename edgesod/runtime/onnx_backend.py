"""Running a graph on ONNX Runtime's CPU provider."""

import math
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import onnxruntime
import psutil

from edgesod.data.images import Floats
from edgesod.errors import InputError, require_between


class Backend(Protocol):
    """A network at a fixed input shape: normalised N×3×H×W in, N×1×H×W probabilities out, owned by the caller."""

    input_shape: tuple[int, ...]

    def __call__(self, batch: Floats) -> Floats: ...


def check_shape(backend: Backend, batch: Floats) -> None:
    if batch.shape != backend.input_shape:
        raise InputError(
            f"This graph takes a batch of shape {backend.input_shape}, not {batch.shape}. "
            "Export again with another --batch or --input-size."
        )


def count_threads(threads: int | None) -> int:
    """By default, one for each core that this process may use."""
    if threads is None:
        allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else math.inf
        return int(min(psutil.cpu_count(logical=False) or 1, allowed))
    require_between("--threads", threads, 1, 1024)
    return threads


def _mapped(path: Path, options: onnxruntime.SessionOptions) -> str | bytes:
    """Bytes are copied twice before the weights are. Those are still copied, so the file may change afterwards."""
    options.add_session_config_entry("session.load_model_format", "ORT")
    if not str(path).isascii():  # the runtime would encode it as UTF-8, whatever the file system has
        return path.read_bytes()
    options.add_session_config_entry("session.use_memory_mapped_ort_model", "1")
    return str(path)


def open_session(
    graph: bytes | Path, threads: int | None = None, config: Mapping[str, str] | None = None, in_order: bool = False
) -> onnxruntime.InferenceSession:
    """A path is that of a graph from `optimise`. `in_order` runs the nodes as listed, and frees memory at once."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    if in_order:
        options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = count_threads(threads)
    # Idle workers would otherwise spin between runs, and take the cores from decoding and resizing.
    for key, value in {"session.force_spinning_stop": "1", **(config or {})}.items():
        options.add_session_config_entry(key, value)
    source = graph if isinstance(graph, bytes) else _mapped(graph, options)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def optimise(graph: bytes) -> bytes:
    """The graph as it runs on this machine, in ONNX Runtime's own format, which `open_session` takes as it is."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 3, 1
    with tempfile.TemporaryDirectory() as folder:
        options.optimized_model_filepath = str(path := Path(folder, "graph.ort"))
        onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        return path.read_bytes()


class OnnxBackend:
    def __init__(
        self, graph: bytes | Path, threads: int | None = None, config: Mapping[str, str] | None = None
    ) -> None:
        self._session = open_session(graph, threads, config)
        (image,) = self._session.get_inputs()
        self._input = image.name
        self.input_shape = tuple(image.shape)

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        probability: Floats = self._session.run(None, {self._input: batch})[0]
        return probability

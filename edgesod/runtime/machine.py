"""The name of the CPU that a graph runs on."""

import platform
import re
from pathlib import Path
from typing import Any

import onnxruntime

from edgesod import __version__
from edgesod.runtime.onnx_backend import count_threads


def describe_device(threads: int | None = None) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    return {
        "name": fields.get("model name") or platform.processor() or platform.machine(),
        # Virtual machines give several generations of a CPU one name.
        "chip": "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields),
        "threads": count_threads(threads),
        "backend": f"edgesod {__version__} with ONNX Runtime {onnxruntime.__version__}",
    }

"""A fair timer, and the name of the CPU that it ran on."""

import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime

from edgesod.runtime.onnx_backend import count_threads

#: Calls take at least this many turns, of at most this length.
MIN_TURNS, TURN_SECONDS = 4, 0.1


def time_calls(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, dict[str, float]]:
    """Percentiles of each call, run for `seconds` in all. They take turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {key: [] for key in calls}
    turns = max(MIN_TURNS, round(seconds / TURN_SECONDS))
    for turn in range(turns):
        for key, call in calls.items():
            if turn == 0 or times[key][-1] < 500:
                call()  # warms the caches that the last turn took over
            until = time.perf_counter() + seconds / turns
            while True:
                start = time.perf_counter()
                call()
                end = time.perf_counter()
                times[key].append((end - start) * 1000)
                if end >= until:
                    break
    return {
        key: {**{f"p{q}_ms": float(np.percentile(values, q)) for q in (50, 90, 99)}, "runs": len(values)}
        for key, values in times.items()
    }


def describe_device(threads: int | None = None) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    fields = dict(re.findall(r"^(.+?)\s*: (.+)$", info.read_text(), re.MULTILINE)) if info.exists() else {}
    return {
        "name": fields.get("model name") or platform.processor() or platform.machine(),
        # Virtual machines give several generations of a CPU one name.
        "chip": "/".join(fields[key] for key in ("cpu family", "model", "CPU part") if key in fields),
        "threads": count_threads(threads),
        "backend": f"ONNX Runtime {onnxruntime.__version__}",
    }

"""A fair timer, and the name of the CPU that it ran on."""

import os
import platform
import re
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil

#: Calls take at least this many turns, of at most this length.
MIN_TURNS, TURN_SECONDS = 4, 0.25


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
    found = re.search(r"^model name\s*:\s*(.+)$", info.read_text(), re.MULTILINE) if info.exists() else None
    return {
        "name": found[1] if found else platform.processor() or platform.machine(),
        "threads": threads or psutil.cpu_count(logical=False) or os.cpu_count(),
        "backend": f"ONNX Runtime {onnxruntime.__version__}",
    }

"""Latency: a fair timer, and `edgesod bench`."""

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

from edgesod.bundle import DEVICES, open_bundle
from edgesod.data.generated import Scene
from edgesod.errors import require_between
from edgesod.files import PathLike, format_header, write_json
from edgesod.runtime.predictor import input_batch, load

ROUNDS = 4


def time_calls(calls: Mapping[str, Callable[[], object]], seconds: float) -> dict[str, dict[str, float]]:
    """Percentiles of each call, run for `seconds` in all. They take turns, so that a busy moment hits them alike."""
    times: dict[str, list[float]] = {key: [] for key in calls}
    for turn in range(ROUNDS):
        for key, call in calls.items():
            if turn == 0 or times[key][-1] < 500:
                call()  # warms the caches that the last turn took over
            until = time.perf_counter() + seconds / ROUNDS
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


def bench(bundle: PathLike, seconds: float = 3.0, threads: int | None = None) -> dict[str, Any]:
    """Time one batch through the `network` alone, and through `predict` on 384×384 images.

    The result is also saved in the bundle, as devices/<device>/bench.json.
    """
    require_between("--seconds", seconds, 0.01, 3600)
    opened, process = open_bundle(bundle), psutil.Process()
    before = process.memory_info().rss
    predictor = load(bundle, threads)
    images = [Scene(0).read()[0]] * predictor.batch
    batch = input_batch(images, predictor.preprocessing, predictor.batch)
    calls = {"network": lambda: predictor.backend(batch), "predict": lambda: predictor.predict_batch(images)}
    latency = time_calls(calls, seconds / 2)
    device, resident = describe_device(threads), process.memory_info().rss
    result = {
        **format_header("bench", 1),
        "model": str(opened),
        "device": device,
        "input_shape": list(batch.shape),
        "latency": latency,
        "images_per_second": predictor.batch * 1000 / latency["predict"]["p50_ms"],
        "memory": {"process_mb": resident / 1e6, "added_by_bundle_mb": (resident - before) / 1e6},
    }
    folder = re.sub(r"[^a-z0-9]+", "-", f"{device['name']} {device['threads']} threads".lower())
    write_json(path := opened.path / DEVICES / folder / "bench.json", result)
    return result | {"saved": str(path)}

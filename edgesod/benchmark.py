"""`edgesod bench`: a bundle's latency, memory and energy on this machine."""

from typing import Any

import psutil

from edgesod.bundle import open_bundle
from edgesod.data.generated import Scene
from edgesod.errors import InputError, require_between, require_known
from edgesod.evaluate.timing import time_calls
from edgesod.files import PathLike, format_header, write_json
from edgesod.runtime import jetson
from edgesod.runtime.engines import Host
from edgesod.runtime.machine import describe_device
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.predictor import input_batch, load


def bench(
    bundle: PathLike,
    seconds: float = 3.0,
    threads: int | None = None,
    backend: str | None = None,
    baseline: str | None = None,
    weights: PathLike | None = None,
) -> dict[str, Any]:
    """Time one batch through the `network` alone, and through `predict` on 384×384 images.

    `baseline="torch-tensorrt"` times the same network there too; it needs the bundle's `weights` unless they are the
    shipped ones. The result is also saved in the bundle, as devices/<device>/bench.json.
    """
    require_between("--seconds", seconds, 0.01, 3600)
    opened, process = open_bundle(bundle), psutil.Process()
    before = process.memory_info().rss
    predictor = load(bundle, threads, backend)
    images = [Scene(0).read()[0]] * predictor.batch
    batch = input_batch(images, predictor.preprocessing, predictor.batch)
    calls = {"network": lambda: predictor.backend(batch), "predict": lambda: predictor.predict_batch(images)}
    predictor.predict_batch(images)
    resident = process.memory_info().rss
    if on_gpu := predictor.runs_on == "tensorrt":
        host = Host.here()
        device = {"name": jetson.board() or host.gpu, "gpu": host.gpu, "backend": f"TensorRT {host.tensorrt}"}
    else:
        route = "machine code" if isinstance(predictor.backend, NativeBackend) else "ONNX Runtime"
        device = describe_device(threads) | {"route": route}
    peer = None
    if baseline is not None:
        require_known("baseline", baseline, ["torch-tensorrt"])
        if not on_gpu:
            raise InputError("--baseline torch-tensorrt is timed beside an engine. Run `edgesod build` on a GPU first.")
        try:
            from edgesod.baseline import torch_tensorrt_baseline
        except ImportError as error:
            raise InputError(f"The baseline needs PyTorch, timm, safetensors and torch-tensorrt: {error}.") from error
        rival, peer = torch_tensorrt_baseline(opened, weights)
        if rival is not None:
            calls[baseline] = lambda: rival(batch)
    latency = time_calls(calls, seconds / 2)
    result = {
        **format_header("bench", 1),
        "model": str(opened),
        "bundle": opened.identity,
        "target": "jetson" if on_gpu else "cpu",
        "device": device,
        "input_shape": list(batch.shape),
        "latency": latency,
        "images_per_second": predictor.batch * 1000 / latency["predict"]["p50_ms"],
        "memory": {"process_mb": resident / 1e6, "added_by_bundle_mb": (resident - before) / 1e6},
        "power": jetson.measure_power(calls["predict"], predictor.batch, seconds),
        "baseline": peer,
    }
    mode = result["power"] and result["power"]["mode"]  # each power mode keeps its own measurement
    label = ("{name} {gpu}" if on_gpu else "{name} {chip} {threads} threads").format(**device)
    write_json(path := opened.device_folder(f"{label} {mode or ''}") / "bench.json", result)
    return result | {"saved": str(path)}

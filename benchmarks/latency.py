"""Our INT8 bundles beside every stock route: in turns in one run, at equal threads.

    python benchmarks/latency.py --data EORSSD

Every route's maps are scored against PyTorch's. One that drops more than the budget, or that finds other objects, is
timed but does not count. If ours is one, its gain is nan. A paper size is untrained, and so is a
`--model package.module:factory`, so there only the float routes' maps are checked.
"""

import math
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch

import edgesod
from common import attempt, drift_of, print_table, shared_options, spread, workplace
from edgesod.bundle import CPU_GRAPH, MANIFEST, open_bundle
from edgesod.cli.plumbing import InputSize
from edgesod.compiler.capture import capture
from edgesod.compiler.simplify import simplify
from edgesod.data.datasets import Dataset, open_dataset
from edgesod.evaluate.timing import time_calls
from edgesod.graph import serialise
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.quantize.calibrate import calibrate
from edgesod.quantize.scales import Calibration
from edgesod.runtime.onnx_backend import Backend, OnnxBackend
from edgesod.runtime.predictor import Predictor
from edgesod.steps.options import Options
from edgesod.steps.precision import batches
from edgesod.steps.subject import Subject
from edgesod.steps.targets import lower
from stock import Stock

OURS = "edgesod INT8"


def int8_peak(threads: int) -> float:
    """MACs per second of wide 3×3 convolutions, which is the most that ONNX Runtime does on this machine."""
    x = np.random.default_rng(0).standard_normal((1, 128, 48, 48), np.float32)
    layers = [layer for _ in range(8) for layer in (torch.nn.Conv2d(128, 128, 3, padding=1), torch.nn.ReLU())]
    macs = simplify(graph := capture(torch.nn.Sequential(*layers), x.shape))[-1]["macs"]
    backend = OnnxBackend(
        serialise(lower(graph, "cpu", "int8", Calibration(calibrate(graph, [x]), "mse")).judged), threads
    )
    assert isinstance(macs, int)
    return macs * 1000 / time_calls({"": partial(backend, x)}, 1.0)[""]["p50_ms"]


def first_result(bundle: Path, image: Path, threads: int) -> float:
    """Seconds of a whole `edgesod predict` on one image."""
    began, out = time.perf_counter(), bundle.with_name(f"maps-{time.time_ns()}")
    command = [sys.executable, "-m", "edgesod", "predict", bundle, image, "--out", out, "--threads", threads]
    subprocess.run(list(map(str, command)), check=True, capture_output=True)
    return time.perf_counter() - began


def stock_routes(stock: Stock) -> dict[str, Callable[[], Backend]]:
    return {
        "PyTorch eager": stock.in_pytorch,
        "torch.compile": partial(stock.in_pytorch, compiled=True),
        "ONNX Runtime FP32": lambda: stock.in_onnx_runtime(stock.exported),
        "ONNX Runtime INT8": lambda: stock.in_onnx_runtime(stock.by_onnx_runtime("MinMax")),
        "OpenVINO FP32": lambda: stock.in_openvino(stock.for_openvino),
        "OpenVINO BF16": lambda: stock.in_openvino(stock.for_openvino, "bf16"),
        "OpenVINO NNCF INT8": lambda: stock.in_openvino(stock.by_nncf("mixed")),
    }


def compare(model: str, dataset: Dataset, work: Path, peak: float, **options: Any) -> list[float]:
    """Print one network's table. Returns our gain over the fastest route that counts, through each interface."""
    size, input_size, batch, threads = (options[key] for key in ("size", "input_size", "batch", "threads"))
    size = None if ":" in model else size
    trained = size == "edge"
    subject = Subject.of(*find_weights(model, size, SHIPPED if trained else None), input_size, batch)
    reference, (height, width) = subject.reference, subject.reference.preprocessing.size
    folder = work / f"{model}-{subject.network.size}-{height if height == width else f'{height}x{width}'}-{batch}"
    if not ((bundle := folder / "bundle") / MANIFEST).exists():
        data = options["data"] if input_size and trained else None
        arguments = {"size": size, "untrained": not trained, "input_size": input_size, "batch": batch, "data": data}
        edgesod.export(model, target="cpu", out=bundle, calibration_images=options["calibration_images"], **arguments)
    inputs = list(batches(dataset.train[: options["calibration_images"]], reference, "reading"))
    click.echo(f"\n{subject.network}, input {inputs[0].shape}")
    makers = stock_routes(Stock(subject.module, inputs, threads, folder))
    backends = attempt({name: make for name, make in makers.items() if name not in options["skip"]})
    routes = {name: Predictor(one, reference.preprocessing) for name, one in backends.items()}
    portable = OnnxBackend(open_bundle(bundle).read(CPU_GRAPH), threads)
    routes[f"{OURS}, without machine code"] = Predictor(portable, reference.preprocessing)
    routes[OURS] = edgesod.load(bundle, threads)

    samples = spread(dataset.test, options["images"])
    drifts, images = drift_of(reference, routes, samples), [sample.read()[0] for sample in samples[:batch]]
    right = {
        name: drift["agreement"]["holds"] and drift["accuracy"]["drop"] <= Options.max_drop
        if trained
        else "INT8" in name or drift["distance"] < 0.01
        for name, drift in drifts.items()
    }
    alone = time_calls({name: partial(route.backend, inputs[0]) for name, route in routes.items()}, options["seconds"])
    whole = time_calls(
        {name: partial(route.predict_batch, images) for name, route in routes.items()}, options["seconds"]
    )
    print_table(
        ("Route", "Network, ms", "Image to map, ms", "Distance", "Drop in S", "Counts"),
        (
            (
                name,
                *(f"{t[name]['p50_ms']:.1f} ({t[name]['p50_ms'] / t[OURS]['p50_ms']:.2f})" for t in (alone, whole)),
                f"{drifts[name]['distance']:.4f}",
                f"{drifts[name]['accuracy']['drop']:+.4f}" if trained else "",
                "yes" if right[name] else "no",
            )
            for name in routes
        ),
    )
    share = open_bundle(bundle).manifest["passes"][-1]["macs"] * 1000 / alone[OURS]["p50_ms"] / peak
    click.echo(
        f"{share:.0%} of the INT8 peak; a first result in {first_result(bundle, samples[0].image, threads):.2f} s"
    )
    if not right[OURS]:
        return [math.nan, math.nan]
    return [min(t[name]["p50_ms"] for name in backends if right[name]) / t[OURS]["p50_ms"] for t in (alone, whole)]


@click.command(help=__doc__)
@shared_options
@click.option("--size", type=click.Choice(("edge", "paper")), default="edge")
@click.option("--input-size", type=InputSize())
@click.option("--batch", default=1)
@click.option("--seconds", default=2.0, help="Per route and interface.")
@click.option("--skip", multiple=True, metavar="ROUTE", help="Such as torch.compile, which takes minutes to start.")
def main(models: list[str], work: str | None, **options: Any) -> None:
    with workplace(work, options["threads"]) as folder:
        click.echo(f"INT8 peak: {(peak := int8_peak(options['threads'])) / 1e9:.0f} GMAC/s")
        gains = [compare(model, open_dataset(options["data"]), folder, peak, **options) for model in models]
    click.echo("\nOur gain over the fastest stock route that counts:")
    for interface, own in zip(("network", "image to map"), zip(*gains, strict=True), strict=True):
        each = ", ".join(f"{model} {gain:.2f}" for model, gain in zip(models, own, strict=True))
        click.echo(f"{interface}: {each}; geometric mean {statistics.geometric_mean(own):.2f}")


if __name__ == "__main__":
    main()

"""Our bundles beside PyTorch eager and `torch.onnx.export` + ONNX Runtime: one network, one run, equal threads.

    python benchmarks/latency.py --data EORSSD

Every route's maps are checked against PyTorch's, so that a fast wrong answer shows.
"""

import tempfile
from functools import partial
from pathlib import Path

import click
import numpy as np
import torch

import edgesod
from edgesod.cli.plumbing import InputSize
from edgesod.compiler.capture import Probability, quiet
from edgesod.data.datasets import open_dataset
from edgesod.evaluate.agreement import distances
from edgesod.evaluate.timing import describe_device, time_calls
from edgesod.runtime.onnx_backend import OnnxBackend
from edgesod.runtime.predictor import Predictor, input_batch
from edgesod.steps.compile import TorchBackend


@click.command(help=__doc__)
@click.option("--data", required=True, help="Images to time and check on, and to calibrate another input size.")
@click.option("--model", default="pcfnet")
@click.option("--input-size", type=InputSize())
@click.option("--batch", default=1)
@click.option("--threads", default=2)
@click.option("--seconds", default=4.0, help="Per route and interface.")
def main(data: str, model: str, input_size: tuple[int, int] | None, batch: int, threads: int, seconds: float) -> None:
    torch.set_num_threads(threads)
    with tempfile.TemporaryDirectory() as scratch, quiet():
        export = partial(edgesod.export, model, input_size=input_size, batch=batch, target="cpu")
        ours = {
            "edgesod FP32": edgesod.load(export("fp32", out=Path(scratch, "fp32")), threads),
            "edgesod INT8": edgesod.load(export(data=data if input_size else None, out=Path(scratch, "int8")), threads),
        }
        preprocessing = ours["edgesod INT8"].preprocessing
        images = [sample.read()[0] for sample in open_dataset(data).validation[: max(16, batch)]]
        inputs = [input_batch(images[start : start + batch], preprocessing, batch) for start in range(0, 16, batch)]
        module = Probability(edgesod.create_model(model, input_size=input_size)).eval()
        stock = Path(scratch, "stock.onnx")
        torch.onnx.export(module, (torch.from_numpy(inputs[0]),), stock, external_data=False, verbose=False)
        routes = {
            "PyTorch eager": Predictor(TorchBackend(module, inputs[0].shape), preprocessing),
            "torch.onnx.export + ONNX Runtime": Predictor(OnnxBackend(stock.read_bytes(), threads), preprocessing),
            **ours,
        }
    expected = [routes["PyTorch eager"].backend(one) for one in inputs]
    network = time_calls({name: partial(route.backend, inputs[0]) for name, route in routes.items()}, seconds)
    whole = time_calls({name: partial(route.predict_batch, images[:batch]) for name, route in routes.items()}, seconds)

    click.echo(
        "{name}, {threads} threads, {backend}".format(**describe_device(threads)) + f", torch {torch.__version__}"
    )
    click.echo(f"{model}, input {inputs[0].shape}; the first image is {images[0].shape}\n")
    click.echo("| Route | Network, ms | INT8 speed-up | Image to map, ms | INT8 speed-up | Distance |")
    click.echo("|---|--:|--:|--:|--:|--:|")
    for name, route in routes.items():
        cells = [
            f"{t[name]['p50_ms']:.1f} | {t[name]['p50_ms'] / t['edgesod INT8']['p50_ms']:.2f}" for t in (network, whole)
        ]
        distance = np.mean(
            [distances(wanted, route.backend(one)) for one, wanted in zip(inputs, expected, strict=True)]
        )
        click.echo(f"| {name} | {' | '.join(cells)} | {distance:.4f} |")


if __name__ == "__main__":
    main()

"""What the benchmarks share: their options, their images, and trying a route that may fail."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import click
import numpy as np
import torch

from edgesod.compiler.origins import first_line
from edgesod.data.datasets import Sample
from edgesod.data.images import Pixels
from edgesod.evaluate.agreement import map_distance
from edgesod.evaluate.drift import Drift, measure_drift
from edgesod.models.registry import NETWORKS
from edgesod.report.entries import describe_machine
from edgesod.runtime.machine import describe_device
from edgesod.runtime.predictor import Predictor

T = TypeVar("T")

MODELS = tuple(dict.fromkeys(network.name for network in NETWORKS))


def shared_options(command: Callable[..., None]) -> Callable[..., None]:
    for option in (
        click.option("--data", required=True, help="EORSSD. Its training images calibrate, and its test images judge."),
        click.option("--model", "models", multiple=True, default=MODELS),
        click.option("--images", default=600, help="How many test images judge, evenly spread."),
        click.option("--calibration-images", default=32),
        click.option("--threads", default=2),
        click.option("--work", help="Keep exported graphs here, and reuse them.  [default: a temporary folder]"),
    ):
        command = option(command)
    return command


@contextmanager
def workplace(work: str | None, threads: int) -> Iterator[Path]:
    torch.set_num_threads(threads)
    click.echo(f"{describe_machine(describe_device(threads))}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as scratch:
        yield Path(work or scratch)


def spread(samples: list[Sample], count: int) -> list[Sample]:
    return [samples[index] for index in np.unique(np.linspace(0, len(samples) - 1, count).astype(int))]


def attempt(makers: Mapping[str, Callable[[], T]]) -> dict[str, T]:
    """What could be made. A peer's failure is a result, and is printed."""
    made = {}
    for name, make in makers.items():
        try:
            made[name] = make()
        except Exception as error:
            click.echo(f"FAILED: {name}: {type(error).__name__}: {first_line(error)}")
    return made


def drift_of(reference: Predictor, routes: Mapping[str, Predictor], samples: list[Sample]) -> dict[str, Drift]:
    """Each route's drift, with the mean `distance` of its saved maps from the reference's."""
    total = dict.fromkeys(routes, 0.0)

    def watch(name: str, sample: Sample, expected: Pixels, actual: Pixels) -> None:
        total[name] += map_distance(expected, actual)

    drifts = measure_drift(reference, routes, samples, watch)
    return {name: drift | {"distance": total[name] / len(samples)} for name, drift in drifts.items()}


def print_table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> None:
    titles = list(header)
    for row in (titles, ["---", *["--:"] * (len(titles) - 1)], *rows):
        click.echo(f"| {' | '.join(map(str, row))} |")

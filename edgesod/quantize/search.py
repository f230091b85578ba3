"""The bounded search for layers to keep in float.

The S-measure of a few dozen images is too noisy to steer by, so the search sees only a smooth distance to the float
network's output, and no labels. It first quantizes each module alone, which is the report's sensitivity. If everything
in INT8 is too far off, it goes on halving the run of layers that does the most harm, which finds the few bad layers
among many in a few trials. It then returns the worst to float, twice as many each time, until it is close enough.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np

from edgesod.data.images import Floats
from edgesod.evaluate.agreement import distances
from edgesod.progress import track
from edgesod.runtime.onnx_backend import Backend

#: The distance allowed per unit of S-measure in the budget. docs/export.md has the measurement.
DISTANCE_PER_DROP = 10.0
PARTS, SPLITS = 14, 12
#: The share of the images that ranks the layers; all of them measure a plan.
RANKING_SHARE = 0.25


@dataclass(frozen=True)
class Plan:
    in_float: list[str]
    distance: float


def choose(plans: Sequence[Plan], max_drop: float) -> Plan:
    """The first plan that is close enough, or failing that the closest."""
    close = (plan for plan in plans if plan.distance <= DISTANCE_PER_DROP * max_drop)
    return next(close, min(plans, key=lambda plan: plan.distance))


@dataclass(frozen=True)
class Part:
    """How far the maps move with only the layers of one module in INT8."""

    module: str
    layers: int
    distance: float


def by_module(layers: Sequence[str]) -> list[tuple[str, tuple[str, ...]]]:
    """Up to `PARTS` modules' paths, each with its layers, from opening up the largest module."""

    def within(run: Sequence[str], depth: int) -> list[tuple[int, str, tuple[str, ...]]]:
        paths = [".".join(layer.rpartition("/")[0].split(".")[:depth]) for layer in run]
        return [(depth, path, tuple(compress(run, map(path.__eq__, paths)))) for path in dict.fromkeys(paths)]

    parts = [(0, "", tuple(layers))]
    for _ in layers:
        index, (depth, _, run) = max(enumerate(parts), key=lambda one: len(one[1][2]))
        if len(parts) - 1 + len(opened := within(run, depth + 1)) > PARTS:
            break
        parts[index : index + 1] = opened
    if len(parts) == 1:  # one module with too many children, or none
        runs = [tuple(layers[i * len(layers) // PARTS : (i + 1) * len(layers) // PARTS]) for i in range(PARTS)]
        return [(" to ".join(dict.fromkeys([run[0], run[-1]])), run) for run in runs if run]
    return [(path or "(top)", run) for _, path, run in parts]


def search(
    layers: Sequence[str],
    build: Callable[[Collection[str]], Backend],
    probes: Sequence[tuple[Floats, Floats]],
    max_drop: float,
) -> tuple[list[Plan], list[Part]]:
    """Every plan tried, in order. `build` takes the layers to keep in float; `probes` are inputs with float outputs."""

    def distance(in_float: Collection[str], count: int) -> float:
        backend = build(in_float)
        return float(np.mean([distances(expected, backend(batch)) for batch, expected in probes[:count]]))

    def harm_alone(run: Sequence[str]) -> float:
        return distance(set(layers) - set(run), max(1, round(len(probes) * RANKING_SHARE)))

    limit, modules = DISTANCE_PER_DROP * max_drop, by_module(layers)
    plans = [Plan([], distance((), len(probes)))]
    harm = {run: harm_alone(run) for _, run in track(modules, "weighing modules")}
    parts = [Part(module, len(run), harm[run]) for module, run in modules]
    if plans[0].distance <= limit:
        return plans, parts
    for _ in track(range(min(SPLITS, len(layers) - len(harm))), "ranking layers"):
        worst = max((run for run in harm if len(run) > 1), key=harm.__getitem__)
        del harm[worst]
        harm |= {half: harm_alone(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    # Independent errors add in squares.
    ranking = [layer for run in sorted(harm, key=lambda run: -(harm[run] ** 2) / len(run)) for layer in run]
    count = 1
    while plans[-1].distance > limit and count <= max(1, len(layers) // 2):
        plans.append(Plan(ranking[:count], distance(ranking[:count], len(probes))))
        count *= 2
    return plans, parts

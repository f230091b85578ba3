"""The bounded search for layers to keep in float.

The S-measure of a few dozen images is too noisy to steer by, so the search sees only a smooth distance to the float
network's output, and no labels. With everything in INT8 and the distance small enough, it ends at once. Otherwise it
quantizes runs of consecutive layers alone, always halving the run that does the most harm, which finds the few bad
layers among many in a few trials. It then returns the worst to float, twice as many each time, until the distance
is small enough.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from edgesod.data.images import Floats
from edgesod.evaluate.agreement import distances
from edgesod.progress import track
from edgesod.runtime.onnx_backend import Backend

#: The distance allowed per unit of S-measure in the budget. docs/export.md has the measurement.
DISTANCE_PER_DROP = 10.0
SPLITS = 16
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


def search(
    layers: Sequence[str],
    build: Callable[[Collection[str]], Backend],
    probes: Sequence[tuple[Floats, Floats]],
    max_drop: float,
) -> list[Plan]:
    """Every plan tried, in order. `build` takes the layers to keep in float; `probes` are inputs with float outputs."""

    def distance(in_float: Collection[str], count: int) -> float:
        backend = build(in_float)
        return float(np.mean([distances(expected, backend(batch)) for batch, expected in probes[:count]]))

    def harm_alone(run: Sequence[str]) -> float:
        return distance(set(layers) - set(run), max(1, round(len(probes) * RANKING_SHARE)))

    limit = DISTANCE_PER_DROP * max_drop
    plans = [Plan([], distance((), len(probes)))]
    if plans[0].distance <= limit:
        return plans
    harm = {tuple(layers): plans[0].distance}
    for _ in track(range(min(SPLITS, len(layers) - 1)), "ranking layers"):
        worst = max((run for run in harm if len(run) > 1), key=harm.__getitem__)
        del harm[worst]
        harm |= {half: harm_alone(half) for half in (worst[: len(worst) // 2], worst[len(worst) // 2 :])}
    # Independent errors add in squares.
    ranking = [layer for run in sorted(harm, key=lambda run: -(harm[run] ** 2) / len(run)) for layer in run]
    count = 1
    while plans[-1].distance > limit and count <= max(1, len(layers) // 2):
        plans.append(Plan(ranking[:count], distance(ranking[:count], len(probes))))
        count *= 2
    return plans

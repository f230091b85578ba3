import numpy as np
import pytest

from edgesod.quantize.search import DISTANCE_PER_DROP, PARTS, SPLITS, choose, search

LAYERS = [f"block.{i // 15}.unit.{i}/Conv_0" for i in range(150)]
PROBES = [(np.zeros((1, 3, 4, 4)), np.ones((1, 1, 4, 4)))] * 4


def run(harm):
    """Search a pretend network whose layers' errors add in squares."""
    built = []

    def build(in_float):
        built.append(in_float)
        error = np.sqrt(sum(harm.get(layer, 1e-4) ** 2 for layer in LAYERS if layer not in in_float))
        return lambda batch: np.full((1, 1, 4, 4), 1 - error)

    return choose(search(LAYERS, build, PROBES, 0.003)[0], 0.003), len(built)


def test_only_the_modules_are_weighed_when_the_budget_already_holds():
    plan, trials = run({})
    assert (plan.in_float, trials) == ([], 1 + 10)


def test_the_harmful_layers_are_found_among_many():
    plan, _ = run({LAYERS[17]: 0.2, LAYERS[120]: 0.1})
    assert plan.in_float == [LAYERS[17], LAYERS[120]]
    assert plan.distance <= DISTANCE_PER_DROP * 0.003


def test_a_hopeless_search_ends_with_its_closest_plan():
    plan, trials = run(dict.fromkeys(LAYERS, 0.05))
    assert trials <= PARTS + 2 * SPLITS + 8
    assert len(plan.in_float) == 64
    assert plan.distance == pytest.approx(0.05 * np.sqrt(150 - 64), rel=0.01)

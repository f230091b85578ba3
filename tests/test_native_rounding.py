"""Rounding to bytes in machine code."""

import numpy as np
import pytest
from helpers import assert_close, needs_machine_code, noise
from native_graphs import GRID, f32, graph_of, nests
from other_cpus import CPUS, imitated

from edgesod.native.expressions import is_op, walk
from edgesod.native.rounding import bound

pytestmark = needs_machine_code


def rounded(op, x):
    return GRID.restore(op, GRID.quantize(op, x))


def in_numpy(x):
    return (np.rint(x / GRID.scale + GRID.zero).clip(0, 255) - GRID.zero) * GRID.scale


@pytest.mark.parametrize("cpu", CPUS)
@pytest.mark.parametrize("length", [1, 3, 8, 16, 32, 203])
def test_each_float_lands_in_its_own_place_however_large(length, cpu, monkeypatch):
    x = noise(1, length)
    x[0, ::5] = np.resize([1e12, -1e12, 3e3, -3e3, np.inf], len(x[0, ::5]))
    assert_close(imitated(graph_of(rounded, x.shape), CPUS[cpu], monkeypatch)(x), in_numpy(x), 0)


@pytest.mark.parametrize(("gain", "needs_cap"), [(0.375, False), (2.0**30, True)])
def test_integers_are_capped_only_where_they_could_outgrow_a_word(gain, needs_cap, monkeypatch):
    def function(op, x):
        stored = GRID.restore(op, op("Concat", GRID.quantize(op, x), axis=0))
        return rounded(op, op("Add", op("Mul", stored, f32(gain)), shifts))

    shifts, x = f32((np.arange(64) + 1 / 16) / 32), 2 * noise(5, 64)
    model = graph_of(function, x.shape)
    nest = nests(model, CPUS["AVX2"])[-1]
    last = next(part for part in walk(nest.stores[0][1]) if is_op(part, "saturate"))
    assert (bound(last.args[0]) >= 2**30) == needs_cap
    assert_close(imitated(model, CPUS["AVX2"], monkeypatch)(x), in_numpy(in_numpy(x) * gain + shifts), 0)

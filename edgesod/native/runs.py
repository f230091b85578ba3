"""Products of bytes that are added up in 16 bits for several steps, which is quicker on x86 without VNNI.

A step multiplies a word of four channels, and each half of the word has a sum of its own. That may wrap around on the
way, but a run's Σ w·(x − zero) must fit 16 bits. By Cauchy and Schwarz it does if ‖w‖·‖x − zero‖ does. So a kernel
first finds how long each pixel's runs may be, and the sums are exact for any image.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import FLOAT, SHORT, WORD, Expr, Literal, Load, Reduce, apply, fold, known
from edgesod.native.loops import Nest
from edgesod.native.program import CHANNELS, Program, allocate
from edgesod.native.windows import Windows

#: The steps of a short run: the first of these that divides the channels. A long run is two short ones.
STEPS = (4, 5, 3)
#: The square of the largest sum, less a margin for the rounding of floats.
LIMIT = 0.9999 * (2**15 - 1) ** 2
#: Finding the pixels' caution takes this many times as long as a count of its operators says.
CHECK = 1.5


def _in_runs(x: Expr, steps: int, order: Sequence[int]) -> Expr:
    """A layer's operand, with its taps first. The channels follow as halves (0), steps (1) and runs (2), in that order.

    A run's steps lie evenly apart, so that neighbouring runs are neighbours in memory.
    """
    split = moves.take(x, 4, np.arange(x.shape[4]).reshape(2, steps, -1))
    return moves.transpose(split, [0, 1, 2, 3, 7, 8, *(4 + axis for axis in order)])


def _norms(weights: NDArray[np.int8], zero: int) -> list[NDArray[Any]]:
    """The largest ‖w‖² of any output, for each first half, second half and long run.

    Inputs that never lie under their zero point reach furthest on the weights of one sign.
    """
    parts = [weights] if zero else [weights.clip(0), weights.clip(max=0)]
    halves = np.concatenate([np.einsum("oyxhslp,oyxhslp->oyxhl", part, part, dtype=np.int32) for part in parts])
    return [own.max(0) for own in (halves[:, :, :, 0], halves[:, :, :, 1], halves.sum(3))]


def _caution(pairs: Expr, weights: NDArray[np.int8], zero: int) -> Expr:
    """For each pixel, 0 if long runs are safe, 1 if short ones are, and else 2."""

    def energy(half: int) -> Expr:
        steps = moves.take(pairs, 6, np.array([half]))
        own = (moves.take(steps, 7, np.array([step])) for step in range(steps.shape[7]))
        return reduce(Expr.__add__, (apply("squares", one, zero, dtype=WORD) for one in own))

    first, second = as_float(energy(0)), as_float(energy(1))
    first, second, both = (
        x * moves.spread(known(norms / LIMIT), x.shape, [4, 5, 8])
        for x, norms in zip((first, second, first + second), _norms(weights, zero), strict=True)
    )
    return fold("max", 4, apply("less", 1.0, apply("max", first, second)) + apply("less", 1.0, both))


def instead_of(
    plain: Reduce, program: Program, padded: Load, kernel: NDArray[np.int8], zero: int, windows: Windows
) -> Expr | None:
    """Σ w·(x − zero), if runs give it sooner than the `plain` fold gives Σ w·x.

    The result's last axes are a run's halves and steps. Beside the inputs and weights, it has what the zero point takes
    off each short run and off the whole sum, and the pixels' caution.
    """
    steps = next((count for count in STEPS if not kernel.shape[1] % (8 * count)), None)
    if windows.group > 1 or steps is None:
        return None
    weights = np.moveaxis(kernel, 1, -1).reshape(len(kernel), *windows.taps, 2, steps, -1, 2)
    pairs = moves.take(replace(windows.inputs(padded, 2), dtype=SHORT), CHANNELS, np.arange(1))
    caution = _caution(_in_runs(pairs, steps, [0, 1, 2]), weights, zero)
    words, factors = (_in_runs(x, steps, [2, 0, 1]) for x in plain.args)
    offsets: Expr = Literal(WORD, shape := words.shape, 0)
    start, levels = offsets, allocate(caution.shape, FLOAT)
    if zero:
        taken = -zero * weights.sum((4, 6), np.int32)
        wrapped = taken.astype(np.int16, order="C").view(np.int32)
        offsets = moves.spread(known(wrapped, WORD), shape, [CHANNELS, 4, 5, 7, 6])
        start = moves.spread(known(taken.sum((1, 2, 3, 4)), WORD), shape, [CHANNELS])
    result = fold("runs", 4, words, factors, offsets, start, moves.spread(levels, shape, range(4)))
    check = Nest([(levels, caution)], program.cpu)
    if CHECK * check.cycles + program.cycles(result, CHANNELS) >= program.cycles(plain, CHANNELS):
        return None
    program.kernels.append(check)
    return result

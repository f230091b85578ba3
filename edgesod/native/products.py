"""Convolutions and matrix products, as sums over windows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves, winograd
from edgesod.native.arithmetic import Grid, as_float, dequantize, integers, quantize
from edgesod.native.expressions import BYTE, WORD, Apply, Expr, Load, Margin, UnsupportedError, fold, is_op, known
from edgesod.native.program import CHANNELS, Program, allocate, is_stored
from edgesod.native.windows import Windows, in_words, kernel_for, per_output

#: Integers are turned into floats ahead of a product that reads each of them more often than this.
MAX_REREADS = 4


@dataclass(frozen=True)
class Rounded:
    """A layer's weights as whole numbers, with the scale and the real bias of each output."""

    kernel: NDArray[np.int8]
    scales: NDArray[np.float32]
    bias: NDArray[Any]


def _fits_shorts(kernel: NDArray[np.int8]) -> bool:
    """Whether each pair's products add up within 16 bits, whatever the inputs."""
    first, second = kernel[:, :-1:2].astype(np.int16), kernel[:, 1::2]
    return bool(np.abs(first + second).max(initial=0) <= 128)


def convolve(program: Program, x: Expr, kernel: Expr, windows: Windows) -> Expr:
    inputs = windows.inputs(program.padded(x, windows.pads, 0))
    return fold("add", 4, inputs * kernel_for(inputs, program.settle(kernel)))


def convolve_integers(
    program: Program, x: Expr, layer: Rounded, windows: Windows, grid: Grid | None, margin: Margin | None = None
) -> Expr:
    """The sums are exact, and the input's zero point comes off with the bias.

    The result is about to be rounded to `grid`, if there is one, and then wants that `margin`.
    """
    if (behind := integers(x)) is None:
        raise UnsupportedError("integer weights on a float input")
    (source, scale, zero), kernel = behind, layer.kernel
    padded, steps = program.padded(source, windows.pads, zero, CHANNELS), layer.scales * np.float32(scale)
    offsets = np.rint(layer.bias / steps) - zero * kernel.sum((1, 2, 3), np.int64)

    def real(sums: Expr, gain: int = 1) -> Expr:
        shifted = sums + per_output(known(offsets * gain, sums.dtype), sums)
        return as_float(shifted) * per_output(known(steps / gain), sums)

    if kernel.shape[1] == 1:  # too short a sum for a float to round it
        inputs = as_float(windows.inputs(padded))
        return real(fold("add", 4, inputs * kernel_for(inputs, known(kernel))))
    if grid and not program.cpu.vnni and (tilings := winograd.choose(kernel, offsets, windows)):
        target, gain = allocate(windows.shape, BYTE, CHANNELS, margin), winograd.gain(tilings)
        winograd.convolve(program, padded, kernel, windows, tilings, lambda x: quantize(real(x, gain), *grid), target)
        return dequantize(target, *grid)
    if not program.cpu.vnni and not _fits_shorts(kernel):
        raise UnsupportedError("weights whose products overflow 16 bits")
    words = replace(windows.inputs(padded, 4), dtype=WORD)
    return real(fold("bytes", 4, words, kernel_for(words, in_words(kernel))))


def _product(left: Expr, right: Expr) -> Expr:
    *stack, rows, length = left.shape
    shape, rank = (*stack, rows, right.shape[-1], length), len(left.shape)
    first = moves.spread(left, shape, [*range(rank - 1), rank])
    return fold("add", rank, first * moves.spread(right, shape, [*range(rank - 2), rank, rank - 1]))


def _row_factors(x: Expr) -> tuple[Expr, Expr | None]:
    """`x` without a factor for each row, such as a softmax leaves, and a column of those factors."""
    if isinstance(x, Apply) and is_op(x, "mul") and is_stored(x.args[0]):
        factors = x.args[1]
        if isinstance(factors, Load) and not np.ptp(factors.tables[-1]):
            return x.args[0], moves.take(factors, len(x.shape) - 1, np.arange(1))
    return x, None


def multiply(program: Program, left: Expr, right: Expr) -> Expr:
    """Of stacks of matrices. An operand is first copied into another layout where that pays."""
    left, factors = _row_factors(left)
    operands = [
        program.store(x) if integers(x) and rereads > MAX_REREADS else program.settle(x)
        for x, rereads in ((left, right.shape[-1]), (right, left.shape[-2]))
    ]

    def product(pair: Sequence[Expr]) -> Expr:
        stack = np.broadcast_shapes(*(x.shape[:-2] for x in pair))
        return _product(*(moves.spread(x, (*stack, *x.shape[-2:])) for x in pair))

    best, least = None, program.cycles(product(operands))
    for side, innermost in ((1, -1), (0, -2)):
        trial, pair = Program(program.cpu), list(operands)
        pair[side] = trial.store(pair[side], innermost)
        if (copying := trial.kernels[0].cycles) < least / 2 and (
            cycles := copying + trial.cycles(product(pair))
        ) < 0.8 * least:
            best, least = (trial, pair), cycles
    if best:
        program.kernels += best[0].kernels
    result = product(best[1] if best else operands)
    return result * moves.spread(factors, result.shape) if factors else result

"""Convolutions, as sums over windows."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import runs, winograd
from edgesod.native.arithmetic import as_float
from edgesod.native.expressions import BYTE, WORD, Expr, Margin, Reduce, UnsupportedError, fold, known
from edgesod.native.program import CHANNELS, Program, allocate
from edgesod.native.rounding import Grid, dequantize, integers, quantize
from edgesod.native.windows import Windows, in_words, kernel_for, per_output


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
    """The sums are exact. The input's zero point comes off with the bias, in float.

    The result is about to be rounded to `grid`, if there is one, and then wants that `margin`.
    """
    if (behind := integers(x)) is None:
        raise UnsupportedError("integer weights on a float input")
    (source, scale, zero), kernel = behind, layer.kernel
    padded, steps = program.padded(source, windows.pads, zero, CHANNELS), layer.scales * np.float32(scale)
    bias = np.rint(layer.bias / steps)
    offsets = bias - zero * kernel.sum((1, 2, 3), np.int64)

    def real(sums: Expr, gain: int = 1, offsets: NDArray[Any] = offsets) -> Expr:
        return as_float(sums) * per_output(known(steps / gain), sums) + per_output(known(offsets * steps), sums)

    if kernel.shape[1] == 1:  # too short a sum for a float to round it
        inputs = as_float(windows.inputs(padded))
        return real(fold("add", 4, inputs * kernel_for(inputs, known(kernel))))
    if grid and not program.cpu.vnni and (method := winograd.choose(kernel, windows)):
        target = allocate(windows.shape, BYTE, CHANNELS, margin)
        winograd.convolve(program, padded, method, lambda x: quantize(real(x, method.gain), *grid), target)
        return dequantize(target, *grid)
    if not program.cpu.vnni and not _fits_shorts(kernel):
        raise UnsupportedError("weights whose products overflow 16 bits")
    words = replace(windows.inputs(padded, 4), dtype=WORD)
    plain = Reduce(WORD, windows.shape, "bytes", (words, kernel_for(words, in_words(kernel))))
    if not program.cpu.vnni and (centred := runs.instead_of(plain, program, padded, kernel, zero, windows)):
        return real(centred, offsets=bias)
    return real(plain)

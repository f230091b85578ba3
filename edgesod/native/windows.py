"""The inputs and weights of a layer with taps, as views with an axis for each thing that it sums over."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.native import moves
from edgesod.native.expressions import WORD, Expr, Shape, known
from edgesod.native.program import CHANNELS


@dataclass(frozen=True)
class Windows:
    """Where a layer's taps fall on its padded input."""

    #: The output's shape.
    shape: Shape
    taps: Sequence[int] = (1, 1)
    strides: Sequence[int] = (1, 1)
    dilations: Sequence[int] = (1, 1)
    pads: Sequence[int] = (0, 0, 0, 0)
    group: int = 1

    def slide(self, padded: Expr, axes: Sequence[int] = (2, 3)) -> Expr:
        for axis in axes:
            starts, taps = np.arange(self.shape[axis]) * self.strides[axis - 2], np.arange(self.taps[axis - 2])
            padded = moves.window(padded, axis, starts, taps * self.dilations[axis - 2])
        return padded

    def inputs(self, padded: Expr, step: int = 1) -> Expr:
        """For each output, every `step`th channel of its group, then the taps."""
        outputs, width = self.shape[CHANNELS], padded.shape[CHANNELS] // self.group
        starts = np.arange(outputs) // (outputs // self.group) * width
        return self.slide(moves.window(padded, CHANNELS, starts, np.arange(0, width, step)))


def per_output(values: Expr, like: Expr) -> Expr:
    return moves.spread(values, like.shape, [CHANNELS])


def kernel_for(inputs: Expr, kernel: Expr) -> Expr:
    return moves.spread(kernel, inputs.shape, [CHANNELS, 4, 5, 6])


def in_words(kernel: NDArray[Any]) -> Expr:
    """Neighbouring input channels packed together. Those that fill up the last word have no weight."""
    filled = np.pad(kernel, [(0, 0), (0, -kernel.shape[1] % (4 // kernel.itemsize)), (0, 0), (0, 0)])
    return known(np.moveaxis(np.ascontiguousarray(np.moveaxis(filled, 1, -1)).view(np.int32), -1, 1), WORD)

"""Scales for activations and integer weights for layers, from a calibration."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.data.images import Floats
from edgesod.errors import InputError
from edgesod.graph import MOVES, name, only_consumer, operand
from edgesod.quantize.ranges import Range, choose_range
from edgesod.quantize.statistics import Statistics

LEVELS = 127


@dataclass
class Calibration:
    """Statistics by tensor name, and the method that turns them into ranges."""

    tensors: dict[str, Statistics]
    method: str
    #: Magnitudes from quantization-aware training. They take the method's place.
    learned: dict[str, float] = field(default_factory=dict)
    _ranges: dict[tuple[str, bool], Range] = field(default_factory=dict, init=False)

    def of(self, value: ir.Value) -> Statistics | None:
        """The statistics of `value`, of the tensor that it was moved or cut from, or of its reshaped self."""
        if name(value) in self.tensors:
            return self.tensors[name(value)]
        if (before := value.producer()) is not None and before.op_type in MOVES:
            return self.of(operand(before, 0))
        after = only_consumer(value)
        return self.tensors.get(name(after.outputs[0])) if after is not None and after.op_type == "Reshape" else None

    def means(self, value: ir.Value) -> NDArray[Any] | None:
        statistics = self.tensors.get(name(value))
        return statistics.means if statistics else None

    def range(self, value: ir.Value, symmetric: bool) -> Range:
        key = name(value), symmetric
        if key not in self._ranges:
            if (statistics := self.of(value)) is None:
                raise InputError(f"The calibration record has nothing on {value.name}. Calibrate again with --data.")
            if limit := self.learned.get(name(value)):
                seen = min(statistics.low, 0), max(statistics.high, 0)
                self._ranges[key] = (-limit, limit) if symmetric else (max(seen[0], -limit), min(seen[1], limit))
            else:
                self._ranges[key] = choose_range(statistics, self.method, symmetric)
        return self._ranges[key]


def largest_pairs(kernel: NDArray[Any]) -> NDArray[Any]:
    """For each output, the largest magnitude of a sum of two neighbours along the last axis."""
    sums = kernel[..., 1:] + kernel[..., :-1]  # named, since mypy takes a minute over it inside np.abs
    return np.asarray(np.abs(sums).reshape(len(kernel), -1).max(1, initial=0))


def _scales(rows: NDArray[Any], floor: Any, scale_type: type, paired: bool) -> Floats:
    """One for each output's row of weights: at least `floor`, and a number that `scale_type` holds.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, so two `paired` weights may add up to
    no more than 128. One level is left for their rounding.
    """
    reach = np.abs(rows).max(1)
    if paired:
        reach = np.maximum(reach, largest_pairs(rows))
    return np.asarray(np.maximum(reach / LEVELS, floor).astype(scale_type), np.float32)


def round_matrix(matrix: Floats, floor: Any, scale_type: type, paired: bool = False) -> tuple[NDArray[np.int8], Floats]:
    """A linear layer's weights as integers, and the scale of each column."""
    scales = _scales(matrix.T, floor, scale_type, paired)
    return np.rint(matrix / scales).clip(-LEVELS, LEVELS).astype(np.int8), scales


def _round_taps(exact: NDArray[Any]) -> NDArray[Any]:
    """Round so that each input's errors add up to under half a step, since its taps see much the same value.

    The taps that were nearest to rounding the other way do so.
    """
    taps = exact.reshape(*exact.shape[:2], -1)
    rounded = np.rint(taps)
    if taps.shape[2] > 1:
        excess = np.rint((rounded - taps).sum(2, keepdims=True))
        rank = np.argsort(np.argsort((taps - rounded) * np.sign(excess), 2, stable=True), 2)
        rounded -= np.sign(excess) * (rank < np.abs(excess))
    return np.asarray(rounded.clip(-LEVELS, LEVELS).reshape(exact.shape))


def round_convolution(
    conv: Convolution, means: NDArray[Any] | None, floor: Any, scale_type: type, paired: bool = False
) -> tuple[Convolution, Floats]:
    """The convolution with whole numbers in its kernel, and the scale of each output.

    Rounding shifts the output by (W − Ŵ)·E[x] on average, so that is added back to the bias.
    """
    kernel, bias = conv.kernel, conv.bias
    # Neighbours are in the order of rows, columns and channels.
    scales = _scales(np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1), floor, scale_type, paired)
    steps = scales[:, None, None, None]
    rounded = _round_taps(kernel / steps)
    if means is not None:
        lost = (kernel - rounded * steps).sum((2, 3)).reshape(conv.group, -1, kernel.shape[1])
        bias = bias + (lost * means.reshape(conv.group, 1, -1)).sum(2).ravel()
    return replace(conv, kernel=rounded, bias=bias), scales

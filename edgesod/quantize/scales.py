"""Scales for activations and integer weights for layers, from a calibration."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.data.images import Floats
from edgesod.errors import InputError
from edgesod.graph import MOVES, constant, name, only_consumer, operand, weights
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


@dataclass(frozen=True)
class IntegerLayer:
    kernel: NDArray[np.int8]
    #: One per output channel, which lies along `axis` of the kernel.
    scales: Floats
    axis: int
    bias: Floats | None


def _reach(kernel: Floats, axis: int, paired: bool) -> Floats:
    """Per output channel, the weight that gets the last level.

    Without VNNI, x86 adds the products of two neighbouring inputs in 16 bits, so two `paired` weights may add up to
    no more than 128. Neighbours are in the order of rows, columns and channels. One level is left for their rounding.
    """
    rows = np.moveaxis(kernel, 1, -1).reshape(len(kernel), -1) if axis == 0 else kernel.T
    alone = np.abs(rows).max(1)
    return np.maximum(alone, np.abs(rows[:, 1:] + rows[:, :-1]).max(1, initial=0)) if paired else alone


def round_layer(
    node: ir.Node, calibration: Calibration, floor: Any, scale_type: type, paired: bool = False
) -> IntegerLayer:
    """Round each output channel's weights, with scales of at least `floor` that `scale_type` holds.

    Rounding shifts a convolution's output by (W − Ŵ)·E[x] on average, so that is added back to its bias.
    """
    kernel = weights(node)
    assert kernel is not None
    axis = 0 if node.op_type == "Conv" else 1
    others = tuple(i for i in range(kernel.ndim) if i != axis)
    scales = np.maximum(_reach(kernel, axis, paired) / LEVELS, floor).astype(scale_type).astype(np.float32)
    steps = np.expand_dims(scales, others)
    rounded = np.rint(kernel / steps).clip(-LEVELS, LEVELS)
    if node.op_type != "Conv":
        return IntegerLayer(rounded.astype(np.int8), scales, axis, None)
    bias = bias_of(node).astype(np.float64)
    statistics = calibration.tensors.get(name(operand(node, 0)))
    if statistics is not None and statistics.means is not None:
        groups = node.attributes.get_int("group", 1)
        lost = (kernel - rounded * steps).sum((2, 3), dtype=np.float64).reshape(groups, -1, kernel.shape[1])
        bias += (lost * statistics.means.reshape(groups, 1, -1)).sum(2).ravel()
    return IntegerLayer(rounded.astype(np.int8), scales, axis, bias.astype(np.float32))


def bias_of(conv: ir.Node) -> Floats:
    bias, kernel = constant(conv.inputs[2]) if len(conv.inputs) > 2 else None, weights(conv)
    assert kernel is not None
    return np.zeros(len(kernel), np.float32) if bias is None else bias

"""Q/DQ for TensorRT, which wants it on the inputs of layers and chooses the precision of their outputs itself.

Everything is signed and symmetric, and biases stay in float. The skip input of a residual sum is quantized too, so
that convolution, sum and activation fuse. Scales are FP16 numbers, as the graph around them will be.

A ReLU's output would use only half of the levels. So the layer before it subtracts 128 steps in its bias and the layers
after it add them back in theirs, which halves the step and costs nothing.

A padded layer cannot do that, since its border has fewer taps. It needs a spare channel, one that hardly ever leaves
zero. That channel is held at −128 and gets minus the sum of the others' weights, so each tap cancels its own shift.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.data.images import Floats
from edgesod.graph import Builder, activations, name, only_consumer, operand, shape, tidy, typed, weights
from edgesod.quantize.regions import layers, rectified_between
from edgesod.quantize.scales import LEVELS, Calibration, round_convolution, round_matrix
from edgesod.quantize.statistics import Statistics

MIN_SCALE = float(np.finfo(np.float16).smallest_normal)
#: A spare channel stays within this share of the range. Halving the step saves three quarters of the noise of
#: rounding, and dropping the channel may add this share back. Its weights may be this many times the largest others.
SPARE_PEAK, SPARE_NOISE, SPARE_WEIGHTS = 1 / 8, 1 / 4, 2


@dataclass(frozen=True)
class Input:
    """What is quantized for a layer, at which scale, and the means of its channels."""

    source: ir.Value
    scale: np.float32
    means: NDArray[Any] | None
    #: What was subtracted from the source, though not from `means`, and the channel that holds only that.
    shift: float = 0.0
    spare: int | None = None

    def through_integers(self, op: Builder) -> ir.Value:
        integers = op("QuantizeLinear", self.source, self.scale, np.int8(0))
        return typed(op("DequantizeLinear", integers, self.scale, np.int8(0)), shape(self.source))


def quantized_inputs(graph: ir.Graph, in_float: Collection[str] = ()) -> list[tuple[ir.Node, int]]:
    """Each node and input index that reads through Q/DQ."""
    chosen = [node for key, node in layers(graph).items() if key not in in_float]
    inputs = [(node, 0) for node in chosen]
    layer_inputs = {node.inputs[0] for node in chosen}
    for node in chosen:
        after = only_consumer(node.outputs[0])
        if node.op_type == "Conv" and after is not None and after.op_type == "Add" and len(activations(after)) == 2:
            skip = 1 - after.inputs.index(node.outputs[0])
            if after.inputs[skip] in layer_inputs and shape(after.inputs[skip]) == shape(after.outputs[0]):
                inputs.append((after, skip))
    return inputs


def _scale(magnitude: float, levels: int) -> np.float32:
    return np.float32(np.float16(np.clip(magnitude / levels, MIN_SCALE, np.finfo(np.float16).max)))


def _largest_sums(kernel: NDArray[Any]) -> NDArray[Any]:
    """For each output, the largest magnitude of a tap's sum over the inputs."""
    return np.asarray(np.abs(kernel.sum(1)).max((1, 2)))


def _spare_channel(statistics: Statistics | None, top: float, readers: Sequence[Convolution]) -> int | None:
    """The channel that the readers would miss least, if both its maximum and its mean square are negligible."""
    if statistics is None or statistics.maxima is None or any(conv.group > 1 for conv in readers):
        return None
    for kernel in (conv.kernel for conv in readers if any(conv.pads)):
        if np.linalg.norm(_largest_sums(kernel)) > SPARE_WEIGHTS * np.linalg.norm(np.abs(kernel).max((1, 2, 3))):
            return None
    heeded = np.concatenate([np.square(conv.kernel).sum((2, 3)) for conv in readers]).sum(0)
    squares = heeded * statistics.maxima * statistics.means  # for x ≥ 0, E[x²] ≤ max(x) · E[x]
    low = heeded * np.square(statistics.maxima) <= heeded.mean() * (SPARE_PEAK * top) ** 2
    quiet = np.flatnonzero(low & (squares <= SPARE_NOISE * heeded.sum() * (top / LEVELS) ** 2 / 12))
    return int(quiet[squares[quiet].argmin()]) if quiet.size else None


def _lower_rectified(value: ir.Value, integer: set[ir.Node], calibration: Calibration, op: Builder) -> Input | None:
    """Move a ReLU's zero to level −128, where only integer layers read it. Saturation then is the ReLU."""
    if (found := rectified_between(value, integer)) is None:
        return None
    writer, readers = found[0], list(map(Convolution.required, found[1]))
    top, spare = calibration.range(value, symmetric=False)[1], None
    padded = any(any(conv.pads) for conv in readers)
    if padded and (spare := _spare_channel(calibration.tensors.get(name(value)), top, readers)) is None:
        return None
    scale = _scale(top, 2 * LEVELS + 1)
    shift = (LEVELS + 1) * float(scale)
    conv = Convolution.required(writer).times_outputs(np.arange(shape(value)[1]) != spare)
    replace(conv, bias=conv.bias - shift).store_in(writer, op)
    means = calibration.means(value)
    if means is not None and spare is not None:
        means = np.where(np.arange(len(means)) == spare, 0, means)
    return Input(writer.outputs[0], scale, means, shift, spare)


def _round_reader(conv: Convolution, source: Input) -> tuple[Convolution, Floats]:
    """`round_convolution`, for a layer that must undo the shift of its source."""
    if source.spare is None or not any(conv.pads):
        bias = conv.bias + source.shift * conv.kernel.sum((1, 2, 3))
        means = None if source.means is None else source.means - source.shift
        return round_convolution(replace(conv, bias=bias), means, MIN_SCALE, np.float16)
    kernel = conv.kernel.copy()
    kernel[:, source.spare] = 0
    floor = np.maximum(_largest_sums(kernel) / LEVELS, MIN_SCALE)
    while True:  # rounding can take a sum past the last level
        rounded, scales = round_convolution(replace(conv, kernel=kernel), source.means, floor, np.float16)
        if not (over := _largest_sums(rounded.kernel) > LEVELS).any():
            rounded.kernel[:, source.spare] = -rounded.kernel.sum(1)
            return rounded, scales
        floor = np.where(over, 1.02 * scales, floor)


def _round_weights(node: ir.Node, source: Input, op: Builder) -> None:
    if (conv := Convolution.of(node)) is None:
        kernel, scales = round_matrix(np.asarray(weights(node)), MIN_SCALE, np.float16)
    else:
        conv, scales = _round_reader(conv, source)
        kernel = conv.kernel.astype(np.int8)
        conv.store_in(node, op)
    restored = op("DequantizeLinear", kernel, scales, np.zeros(len(scales), np.int8), axis=0 if conv else 1)
    node.replace_input_with(1, typed(restored, kernel.shape))


def insert_tensorrt_qdq(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> None:
    """Put every layer in INT8 but those named in `in_float`."""
    op, readers = Builder(model.graph), quantized_inputs(model.graph, in_float)
    integer = {node for node, _ in readers}
    inputs: dict[ir.Value, Input] = {}
    for value in dict.fromkeys(operand(node, index) for node, index in readers):
        low, high = calibration.range(value, symmetric=True)
        plain = Input(value, _scale(max(-low, high), LEVELS), calibration.means(value))
        inputs[value] = _lower_rectified(value, integer, calibration, op) or plain
    restored = {value: one.through_integers(op) for value, one in inputs.items()}
    for node, index in readers:
        if node.op_type != "Add":
            _round_weights(node, inputs[operand(node, 0)], op)
        node.replace_input_with(index, restored[operand(node, index)])
    tidy(model)

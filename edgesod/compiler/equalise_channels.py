"""Even out the channels of a map between layers, so that one INT8 scale suits them all.

For s > 0, W·relu(z) = (W·s)·relu(z/s), so a channel can be scaled in its batch normalisation and unscaled in the
convolutions that read it. The normalisation also tells each channel's range without data: about β ± 4|γ|. A
depthwise reader takes the whole factor for free, since its weights have a scale per channel. A dense reader would
pay in the rounding of its own weights, so it takes the cube root.

A residual sum is scaled likewise, but its skip input then needs a layer of its own, so only a very uneven one is.

Where other operators read an uneven map too, its depthwise readers get an even copy of their own. They suffer most
from a shared scale, since each of their outputs sees one channel, and the next normalisation amplifies a narrow one.

Calibration records describe the graph after this pass. Changing its factors needs a migration for them.
"""

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution, scale_inputs
from edgesod.data.images import Floats
from edgesod.graph import Builder, constant, name, only_consumer, operand, producer, shape, tidy, typed, weights

DEVIATIONS, MAX_GAIN = 4, 32
#: The ratio of the widest channel to the median one from which a sum is worth another layer.
UNEVEN = 8
#: The same for a copy, against the channel that this share of the others is narrower than.
NARROW = 0.1

#: A convolution, and the first of its input channels that the map supplies.
Reader = tuple[ir.Node, int]


def _readers(value: ir.Value, offset: int = 0) -> list[Reader] | None:
    """The convolutions that the map reaches through steps that keep a positive factor, or None if others read it."""
    found: list[Reader] = []
    for node, index in value.uses():
        after: list[Reader] | None = None
        if node.op_type == "Conv" and (kernel := weights(node)) is not None and kernel.ndim == 4:
            after = [(node, offset)]
        elif node.op_type in ("Relu", "AveragePool"):
            after = _readers(node.outputs[0], offset)
        elif node.op_type == "Concat" and node.attributes.get_int("axis") == 1:
            after = _readers(node.outputs[0], offset + sum(shape(before)[1] for before in node.inputs[:index]))
        if after is None:
            return None
        found += after
    return None if value.is_graph_output() else found


def _reach(value: ir.Value, rectified: bool = False) -> Floats | None:
    """How far each channel goes from zero, for a normalisation's output or a sum of such."""
    node = value.producer()
    if node is not None and node.op_type == "Add":
        first, second = (_reach(operand(node, index)) for index in (0, 1))
        return None if first is None or second is None or first.shape != second.shape else np.hypot(first, second)
    if node is None or node.op_type != "BatchNormalization":
        return None
    gamma, beta = constant(node.inputs[1]), constant(node.inputs[2])
    return None if gamma is None or beta is None else (beta if rectified else np.abs(beta)) + DEVIATIONS * np.abs(gamma)


def _divide(node: ir.Node, index: int, share: Floats, op: Builder) -> None:
    """Make one input of a sum that many times smaller: in its normalisation if nothing else reads that."""
    value = operand(node, index)
    if (norm := value.producer()) and norm.op_type == "BatchNormalization" and only_consumer(value):
        _divide_normalised(norm, share, op)
    else:
        scaled = typed(op("Conv", value, (1 / share).reshape(-1, 1, 1, 1), group=len(share)), shape(value))
        scaled.name = f"{name(node.outputs[0])}.evened_{index}"  # calibration records need a lasting name
        node.replace_input_with(index, scaled)


def _divide_normalised(norm: ir.Node, share: Floats, op: Builder) -> None:
    for index in (1, 2):
        norm.replace_input_with(index, op.value(np.asarray(constant(norm.inputs[index])) / share))


def _multiply(reader: Reader, share: Floats, op: Builder) -> None:
    (conv, offset), kernel = reader, np.asarray(weights(reader[0]))
    factors = np.ones(shape(conv.inputs[0])[1], np.float32)
    factors[offset : offset + len(share)] = share
    conv.replace_input_with(1, op.value(scale_inputs(kernel, factors)))


def _copy(value: ir.Value, op: Builder, tag: str) -> ir.Value:
    """The value once more, from the input of its normalised 1×1 convolution; or itself, if it is no such result."""
    norm = value.producer()
    conv = Convolution.of(operand(norm, 0).producer()) if norm and norm.op_type == "BatchNormalization" else None
    if norm is None or conv is None or not conv.is_pointwise:
        return value
    again = op(norm.op_type, conv.emit(op), *norm.inputs[1:], epsilon=norm.attributes.get_float("epsilon", 1e-5))
    return typed(again, shape(value), label=f"{name(value)}.{tag}")


def _copy_for_depthwise(node: ir.Node, op: Builder) -> None:
    value = node.outputs[0]
    own = [
        user for user in value.consumers() if (conv := Convolution.of(user)) and conv.kernel.shape[1] == 1 < conv.group
    ]
    reach = _reach(value) if 0 < len(own) < len(value.consumers()) else None
    if reach is None or reach.max() <= UNEVEN * np.quantile(reach, NARROW):
        return
    share = np.maximum(reach / reach.max(), 1 / MAX_GAIN)
    if node.op_type == "Add" and all(shape(one) == shape(value) for one in node.inputs):
        parts = [operand(node, index) for index in (0, 1)]
        parts = [_copy(part, op, "copy") if only_consumer(part) else part for part in parts]
        even = typed(op("Add", *parts), shape(value), label=f"{name(value)}.even")
        for index in (0, 1):
            _divide(producer(even), index, share, op)
    elif (even := _copy(value, op, "even")) is not value:
        _divide_normalised(producer(even), share, op)
    else:
        return
    for reader in own:
        reader.replace_input_with(0, even)
        _multiply((reader, 0), share, op)


def equalise_channels(model: ir.Model) -> None:
    op, nodes = Builder(model.graph), list(model.graph)
    for node in nodes:
        _copy_for_depthwise(node, op)
    for node in nodes:
        value, is_sum = node.outputs[0], node.op_type == "Add"
        reach = _reach(value, rectified=all(user.op_type == "Relu" for user in value.consumers()))
        if reach is None or (widest := reach.max()) <= 0 or not (readers := _readers(value)):
            continue
        if is_sum and (widest < UNEVEN * np.median(reach) or any(shape(one) != shape(value) for one in node.inputs)):
            continue
        share = np.maximum(reach / widest, 1 / MAX_GAIN)
        if any(shape(conv.inputs[1])[1] > 1 for conv, _ in readers):
            # In float32 the last bit depends on the CPU, and a record's verdict holds only for the very same graph.
            share = np.cbrt(share, dtype=np.float64).astype(np.float32)
        if is_sum:
            share = share / np.median(share)
            for index in (0, 1):
                _divide(node, index, share, op)
        else:
            _divide_normalised(node, share, op)
        for reader in readers:
            _multiply(reader, share, op)
    tidy(model)

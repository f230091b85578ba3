"""Fold batch normalisation into the layer before it: γ(Wx + b − μ)/σ + β = (γW/σ)x + γ(b − μ)/σ + β.

It passes back through sums and enlargements to reach the layers, and into the learned values of an attention, since
the weights of both interpolation and softmax add up to one.

One that reaches no layer becomes x·a + b, which runs in any precision and which TensorRT fuses with its neighbours.
"""

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnxscript import rewriter
from onnxscript.rewriter.rules import common as rules

from edgesod.compiler.convolutions import Convolution
from edgesod.compiler.interpolation import enlarges_bilinearly
from edgesod.compiler.moves import moves_before, places
from edgesod.graph import Builder, constant, name, only_consumer, operand, shape, tidy, typed, weights

Vector = NDArray[np.float64]
#: A node, one of its inputs, and the constant that takes its place.
Edit = tuple[ir.Node, int, NDArray[Any]]


def _into_values(value: ir.Value, gain: Vector, shift: Vector) -> list[Edit] | None:
    chain = moves_before(value)
    product = operand(chain[0], 0).producer() if chain else None
    if product is None or (matrix := weights(product)) is None or product.op_type != "MatMul":
        return None
    softmax, columns = operand(product, 0).producer(), matrix.shape[-1]
    alone = all(only_consumer(node.outputs[0]) for node in (product, *chain))
    if not alone or softmax is None or softmax.op_type != "Softmax" or columns != len(gain):
        return None
    by_rows = softmax.attributes.get_int("axis", -1) in (-1, len(shape(softmax.outputs[0])) - 1)
    as_channels = (np.moveaxis(places(chain) % columns, 1, -1) == np.arange(columns)).all()
    return [(product, 1, matrix * gain + shift)] if by_rows and as_channels else None


def _edits(value: ir.Value, gain: Vector, shift: Vector) -> list[Edit] | None:
    """The new constants that make `value` come out as gain · value + shift, if there are such."""
    node = value.producer()
    if node is None or only_consumer(value) is None:
        return None
    if (conv := Convolution.of(node)) is not None:
        return [(node, 1, conv.kernel * gain[:, None, None, None]), (node, 2, conv.bias * gain + shift)]
    if enlarges_bilinearly(node):
        return _edits(operand(node, 0), gain, shift)
    if node.op_type == "Add" and node.inputs[0] is not node.inputs[1] and {*map(shape, node.inputs)} == {shape(value)}:
        first, second = _edits(operand(node, 0), gain, shift), _edits(operand(node, 1), gain, 0 * shift)
        return first and second and first + second
    return _into_values(value, gain, shift)


def _fold(norm: ir.Node, op: Builder) -> None:
    gamma, beta, mean, variance = (np.asarray(constant(value), np.float64) for value in norm.inputs[1:])
    gain, sides = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5)), shape(norm.outputs[0])
    shift, source = beta - gain * mean, operand(norm, 0)
    if edits := _edits(source, gain, shift):
        for node, index, array in edits:
            node.resize_inputs(max(len(node.inputs), index + 1))
            node.replace_input_with(index, op.value(array.astype(np.float32)))
        op.replace(norm.outputs[0], source)
        op.discard(norm.outputs[0])
        return
    per_channel = (1, -1, *[1] * (len(sides) - 2))
    scaled = typed(op("Mul", source, gain.astype(np.float32).reshape(per_channel)), sides)
    scaled.name = f"{name(norm.outputs[0])}.scaled"  # calibration records need a lasting name
    op.replace(norm.outputs[0], op("Add", scaled, shift.astype(np.float32).reshape(per_channel)))


def fold_normalisation(model: ir.Model) -> None:
    folds = (
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
    )
    rewriter.RewritePass(folds)(model)
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.op_type == "BatchNormalization" and all(constant(value) is not None for value in node.inputs[1:]):
            _fold(node, op)
    tidy(model)

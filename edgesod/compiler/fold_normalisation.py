"""Fold batch normalisation into the layer before it: γ(Wx + b − μ)/σ + β = (γW/σ)x + γ(b − μ)/σ + β.

One that follows no layer becomes x·a + b, which runs in any precision and which TensorRT fuses with its neighbours.
"""

import numpy as np
import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.rules import common as rules

from edgesod.graph import Builder, constant, name, shape, tidy, typed


def _as_arithmetic(norm: ir.Node, op: Builder) -> None:
    gamma, beta, mean, variance = (np.asarray(constant(value), np.float64) for value in norm.inputs[1:])
    gain, sides = gamma / np.sqrt(variance + norm.attributes.get_float("epsilon", 1e-5)), shape(norm.outputs[0])
    per_channel = (1, -1, *[1] * (len(sides) - 2))
    scaled = typed(op("Mul", norm.inputs[0], gain.astype(np.float32).reshape(per_channel)), sides)
    scaled.name = f"{name(norm.outputs[0])}.scaled"  # calibration records need a lasting name
    op.replace(norm.outputs[0], op("Add", scaled, (beta - gain * mean).astype(np.float32).reshape(per_channel)))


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
            _as_arithmetic(node, op)
    tidy(model)

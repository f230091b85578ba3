"""Fold batch normalisation into the layer before it: γ(Wx + b − μ)/σ + β = (γW/σ)x + γ(b − μ)/σ + β."""

import onnx_ir as ir
from onnxscript import rewriter
from onnxscript.rewriter.rules import common as rules


def fold_normalisation(model: ir.Model) -> None:
    folds = (
        rules.fuse_batchnorm_into_conv_rule,
        rules.fuse_batchnorm_into_conv_transpose_rule,
        rules.fuse_batchnorm_into_gemm_rule,
    )
    rewriter.RewritePass(folds)(model)

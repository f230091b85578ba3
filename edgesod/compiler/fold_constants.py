"""Evaluate what does not depend on the image, and drop what does nothing or feeds nothing."""

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript import optimizer, rewriter
from onnxscript.rewriter.rules import common as rules

from edgesod.graph import DOMAIN, Builder, attributes_of, constant, tidy
from edgesod.ops import SPECIAL

#: Elements. High enough to fold the transposed weights of any linear layer.
_LIMIT = 1 << 26
# Picked one by one: the stock set takes x + 1e-8 for x, and its rule for paired slices is quadratic in the graph.
_RULES = (
    rules.cast_constant_of_shape_rule,
    rules.collapse_slice_rule,
    rules.fuse_pad_into_conv_rule,
    rules.materialize_reshape_shape_rule,
    rules.max_min_rule,
    rules.min_max_rule,
    rules.no_op_cast_rule,
    rules.no_op_expand_rule,
    rules.no_op_transpose_rule,
    rules.remove_optional_bias_from_conv_rule,
    rules.reshape_reshape_rule,
    rules.transpose_transpose_rule,
    rules.unsqueeze_unsqueeze_rule,
)


def _evaluate_special(model: ir.Model) -> bool:
    """Such as the FFT of a learned kernel. Returns whether there was one."""
    special = [node for node in model.graph if node.domain == DOMAIN]
    fixed = [node for node in special if all(constant(value) is not None for value in node.inputs)]
    op = Builder(model.graph)
    for node in fixed:
        results = SPECIAL[node.op_type].reference(*map(constant, node.inputs), **attributes_of(node))
        for old, array in zip(node.outputs, results, strict=True):
            op.replace(old, op("Identity", array.astype(np.float32)))
    if fixed:
        tidy(model)
    return bool(fixed)


def fold_constants(model: ir.Model) -> None:
    def evaluate() -> None:
        optimizer.fold_constants(model, onnx_shape_inference=True, input_size_limit=_LIMIT, output_size_limit=_LIMIT)
        common.RemoveUnusedNodesPass()(model)
        if _evaluate_special(model):
            evaluate()

    evaluate()
    rewriter.RewritePass(_RULES)(model)
    evaluate()
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)

"""The passes that every target shares, in order. The result is the float graph that calibration measures."""

import onnx_ir as ir

from edgesod.compiler.fold_constants import fold_constants
from edgesod.compiler.lower_dynamic_conv import lower_dynamic_conv

PASSES = (fold_constants, lower_dynamic_conv)


def simplify(model: ir.Model) -> ir.Model:
    for rewrite in PASSES:
        rewrite(model)
    return model

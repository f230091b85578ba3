"""The passes that every target shares, in order. The result is the float graph that calibration measures."""

import onnx_ir as ir

from edgesod.compiler.equalise_channels import equalise_channels
from edgesod.compiler.fold_constants import fold_constants
from edgesod.compiler.fold_normalisation import fold_normalisation
from edgesod.compiler.lower_dynamic_conv import lower_dynamic_conv
from edgesod.compiler.merge_duplicates import merge_duplicates

PASSES = (fold_constants, equalise_channels, fold_normalisation, merge_duplicates, lower_dynamic_conv)


def simplify(model: ir.Model) -> ir.Model:
    for rewrite in PASSES:
        rewrite(model)
    return model

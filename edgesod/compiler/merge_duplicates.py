"""Store equal constants once, and compute equal nodes once."""

import onnx_ir as ir
from onnx_ir.passes import common

from edgesod.graph import tidy


def merge_duplicates(model: ir.Model) -> None:
    ir.passes.Sequential(
        common.RemoveUnusedNodesPass(),
        common.DeduplicateInitializersPass(),
        common.CommonSubexpressionEliminationPass(),
        common.NameFixPass(),
    )(model)
    tidy(model, infer=True)

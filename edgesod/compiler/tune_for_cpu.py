"""The exact rewrites that suit ONNX Runtime's CPU kernels, for whatever is left in float."""

import onnx_ir as ir

from edgesod.compiler.float_forms import float_forms
from edgesod.compiler.scale_after_product import scale_after_product
from edgesod.compiler.shorten_moves import shorten_moves
from edgesod.graph import Builder, tidy


def tune_for_cpu(model: ir.Model, plain: bool = False) -> None:
    """A `plain` graph gets only what saves work on any runtime."""
    op = Builder(model.graph)
    for rewrite in (scale_after_product,) if plain else (scale_after_product, shorten_moves, float_forms):
        rewrite(model.graph, op)
        tidy(model)

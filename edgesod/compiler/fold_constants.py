"""Evaluate what does not depend on the image, fold batch normalisation into its layer, and drop dead nodes."""

import onnx_ir as ir
from onnxscript import optimizer

from edgesod.graph import tidy

#: Elements. High enough to fold the transposed weights of any linear layer.
_LIMIT = 1 << 26


def fold_constants(model: ir.Model) -> None:
    optimizer.optimize_ir(model, num_iterations=3, input_size_limit=_LIMIT, output_size_limit=_LIMIT)
    tidy(model)

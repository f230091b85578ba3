"""Even out the channels of a map between two layers, so that one INT8 scale suits them all.

For s > 0, W·relu(z) = (W·s)·relu(z/s), so a channel can be scaled in its batch normalisation and unscaled in the
convolution that reads it. The normalisation also tells each channel's range without data: about β ± 4|γ|. A
depthwise reader takes the whole factor for free, since its weights have a scale per channel. A dense reader would
pay in the rounding of its own weights, so it takes the square root.

Calibration records describe the graph after this pass. Changing its factors needs a migration for them.
"""

import numpy as np
import onnx_ir as ir

from edgesod.graph import Builder, constant, only_consumer, weights

DEVIATIONS, MAX_GAIN = 4, 32


def equalise_channels(model: ir.Model) -> None:
    op = Builder(model.graph)
    for norm in model.graph:
        if norm.op_type != "BatchNormalization" or (reader := only_consumer(norm.outputs[0])) is None:
            continue
        rectified = reader.op_type == "Relu"
        if rectified and (reader := only_consumer(reader.outputs[0])) is None:
            continue
        gamma, beta, kernel = constant(norm.inputs[1]), constant(norm.inputs[2]), weights(reader)
        if reader.op_type != "Conv" or gamma is None or beta is None or kernel is None or kernel.ndim != 4:
            continue
        reach = (beta if rectified else np.abs(beta)) + DEVIATIONS * np.abs(gamma)
        if (widest := reach.max()) <= 0:
            continue
        share = np.maximum(reach / widest, 1 / MAX_GAIN)
        share = share if kernel.shape[1] == 1 else np.sqrt(share)
        groups = reader.attributes.get_int("group", 1)
        grouped = kernel.reshape(groups, -1, *kernel.shape[1:]) * share.reshape(groups, 1, -1, 1, 1)
        norm.replace_input_with(1, op.value(gamma / share))
        norm.replace_input_with(2, op.value(beta / share))
        reader.replace_input_with(1, op.value(grouped.reshape(kernel.shape)))

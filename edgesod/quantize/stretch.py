"""Stretch the channels of a rectified map that calibration found narrow, so that they get more of its levels.

For g > 0, W·relu(z) = (W/g)·relu(g·z). This ends what compiler/equalise_channels begins without data: a normalisation
tells a channel's spread, but not how long its tail is. A measured maximum is unsure, so a channel gets only the square
root of the room that it has, or the cube root where a dense layer would pay in the rounding of its weights. None passes
the map's range, which therefore stays as it is.
"""

from collections.abc import Collection
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, name, tidy
from edgesod.quantize.regions import layers, rectified_between
from edgesod.quantize.scales import Calibration

#: Its square root must stay under FP16's headroom, since what the ReLU cuts off grows too.
MAX_ROOM = 16


def stretch_channels(model: ir.Model, calibration: Calibration, in_float: Collection[str] = ()) -> Calibration:
    """Returns the calibration with the channels' new means and maxima."""
    if calibration.learned:  # training has fitted the channels to the ranges
        return calibration
    op, tensors = Builder(model.graph), dict(calibration.tensors)
    integer = {node for key, node in layers(model.graph).items() if key not in in_float}
    for value in [node.outputs[0] for node in model.graph]:
        if (found := rectified_between(value, integer)) is None or name(value) not in tensors:
            continue
        statistics, (writer, readers) = tensors[name(value)], found
        top = calibration.range(value, symmetric=False)[1]
        if statistics.maxima is None or statistics.means is None or top <= 0:
            continue
        room = top / statistics.maxima.astype(np.float64).clip(top / MAX_ROOM, top)
        separate = all(Convolution.required(reader).kernel.shape[1] == 1 for reader in readers)
        gains = (np.sqrt(room) if separate else np.cbrt(room)).astype(np.float32).astype(np.float64)
        Convolution.required(writer).times_outputs(gains).store_in(writer, op)
        for reader in readers:
            Convolution.required(reader).times_inputs(1 / gains).store_in(reader, op)
        tensors[name(value)] = replace(statistics, means=statistics.means * gains, maxima=statistics.maxima * gains)
    tidy(model)
    return replace(calibration, tensors=tensors)

"""A map of very uneven channels between a layer and a depthwise one, behind an activation such as SiLU.

On one scale, a narrow channel would get a level or two, and each output of a depthwise layer sees one channel alone.
The factors of stretch.py pass only through a ReLU. So here both layers' results stay unrounded, each channel is
multiplied after the activation, and the depthwise weights are divided. No channel passes the top of the map's range.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from edgesod.compiler.convolutions import Convolution
from edgesod.graph import Builder, activations, name, producer, shape, tidy, typed
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import Calibration
from edgesod.quantize.statistics import Statistics

#: A channel's room is the map's range over its own. A map is uneven if its median channel has this much.
UNEVEN = 2
#: A measured maximum is unsure, so a channel gets the room that it has, up to this, to the power of three quarters.
MAX_ROOM = 64


@dataclass(frozen=True)
class Uneven:
    writer: ir.Node
    reader: ir.Node
    gains: NDArray[np.float32]


def ends(maps: Sequence[Uneven]) -> set[ir.Node]:
    """The layers whose results must not be rounded on one scale. A depthwise one's are as uneven as its inputs."""
    return {node for one in maps for node in (one.writer, one.reader)}


def _writer(value: ir.Value, depth: int = 6) -> ir.Node | None:
    """The one convolution from whose result a few steps make `value`."""
    node = value.producer()
    if node is None or node.op_type == "Conv":
        return node
    sources = activations(node)
    found = {_writer(source, depth - 1) if depth and shape(source) == shape(value) else None for source in sources}
    return found.pop() if len(found) == 1 else None


def _gains(source: ir.Value, calibration: Calibration) -> NDArray[np.float32] | None:
    """For a map that is uneven. Only maxima are known by channel, so each may reach as low as the whole map."""
    statistics = calibration.tensors.get(name(source))
    if statistics is None or statistics.maxima is None:
        return None
    low, top = calibration.range(source, symmetric=False)
    if top <= -low:
        return None
    room = top / statistics.maxima.astype(np.float64).clip(max(-low, top / MAX_ROOM), top)
    return np.asarray(room**0.75, np.float32) if np.median(room) >= UNEVEN else None


def find_uneven(graph: ir.Graph, calibration: Calibration) -> list[Uneven]:
    if calibration.learned:  # training has fitted the channels to the ranges
        return []
    found = []
    for reader in layers(graph).values():
        conv = Convolution.of(reader)
        if conv is None or conv.kernel.shape[1] > 1 or not (writer := _writer(conv.source)):
            continue
        if conv.source.producer() is not writer and producer(conv.source).op_type != "Relu":
            found += [] if (gains := _gains(conv.source, calibration)) is None else [Uneven(writer, reader, gains)]
    return found


def even_out(
    model: ir.Model, calibration: Calibration, maps: Sequence[Uneven], in_float: Collection[str]
) -> Calibration:
    """Returns the calibration with the new maps."""
    op, tensors = Builder(model.graph), dict(calibration.tensors)
    even: dict[ir.Value, ir.Value] = {}
    for one in (one for one in maps if name(one.reader.outputs[0]) not in in_float):
        conv = Convolution.required(one.reader)
        if (x := conv.source) not in even:
            even[x] = typed(op("Mul", x, one.gains.reshape(-1, 1, 1)), shape(x), label=f"{name(x)}.stretched")
            (low, top), means = calibration.range(x, symmetric=False), np.asarray(calibration.means(x))
            tensors[name(even[x])] = Statistics(low * float(one.gains.max()), top, means=means * one.gains)
        one.reader.replace_input_with(0, even[x])
        conv.times_inputs(1 / one.gains.astype(np.float64)).store_in(one.reader, op)
    tidy(model)
    return replace(calibration, tensors=tensors)

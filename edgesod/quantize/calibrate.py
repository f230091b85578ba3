"""Run images through the float graph and gather statistics. One calibration serves every target and precision."""

from collections.abc import Iterable

import numpy as np
import onnx_ir as ir
import onnxruntime

from edgesod.bundle import INPUT
from edgesod.compiler.lower_special import expand_special
from edgesod.data.images import Floats
from edgesod.errors import InputError
from edgesod.graph import MOVES, Builder, is_float, name, operand, serialise, tidy, typed
from edgesod.quantize.cpu_regions import quantized_values
from edgesod.quantize.regions import layers
from edgesod.quantize.statistics import Statistics
from edgesod.quantize.tensorrt_qdq import quantized_inputs
from edgesod.runtime.onnx_backend import open_session


def _probe(model: ir.Model, whole: list[str], bounded: list[str]) -> onnxruntime.InferenceSession:
    """A session that returns the `whole` tensors, then the minimum and maximum of each `bounded` one."""
    expand_special(model := model.clone(), "cpu")
    graph = model.graph
    values, op = ir.convenience.create_value_mapping(graph), Builder(graph)
    graph.outputs.clear()
    graph.outputs.extend(values[key] for key in whole)
    for key in bounded:
        for kind in ("ReduceMin", "ReduceMax"):
            graph.outputs.append(typed(op(kind, values[key], keepdims=0), ()))
            # Right behind its tensor, and run in that order, so that the tensor is freed as early as usual.
            reduction, producer = graph[-1], values[key].producer()
            assert producer is not None
            graph.remove(reduction)
            graph.insert_after(producer, reduction)
    tidy(model)
    return open_session(serialise(model), in_order=True)


def calibrate(model: ir.Model, batches: Iterable[Floats]) -> dict[str, Statistics]:
    """Histograms of what may become INT8, and the extremes of every other computed tensor, for FP16."""
    graph = model.graph
    counted = {name(value) for value in quantized_values(graph)}
    counted |= {name(operand(node, index)) for node, index in quantized_inputs(graph)}
    averaged = {name(operand(node, 0)) for node in layers(graph).values() if node.op_type == "Conv"}
    results = [value for node in graph if node.op_type not in MOVES for value in node.outputs if is_float(value)]
    computed = {name(value) for value in results if value.uses() or value.is_graph_output()}
    whole, bounded = sorted(counted - {INPUT}), sorted(computed - counted)
    session = _probe(model, whole, bounded)
    tensors = {key: Statistics() for key in (INPUT, *whole, *bounded)}

    def observe(batch: Floats, seen: int) -> None:
        outputs = session.run(None, {INPUT: batch})
        for key, tensor in zip((INPUT, *whole), (batch, *outputs), strict=False):
            tensors[key].count(tensor)
            if key in averaged:
                tensors[key].add_channels(tensor, seen)
        for key, low, high in zip(bounded, outputs[len(whole) :: 2], outputs[len(whole) + 1 :: 2], strict=True):
            tensors[key].widen(low, high)

    for seen, batch in enumerate(batches, 1):
        observe(batch, seen)
    for key, statistics in tensors.items():
        if key in counted and not np.isfinite([statistics.low, statistics.high]).all():
            raise InputError(f"The float network gives NaN or infinity in {key}, so it cannot be calibrated.")
        statistics.settle()
    return tensors

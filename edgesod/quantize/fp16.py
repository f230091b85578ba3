"""FP16 as types in the graph, which is how a strongly typed TensorRT network is told its precision."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from edgesod.graph import MOVES, Builder, activations, constant, is_float, name, shape, tidy, typed, weights
from edgesod.quantize.regions import spectral_nodes
from edgesod.quantize.scales import Calibration

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT
LARGEST, SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)
#: A calibrated peak may be exceeded this many times in flight without overflow.
HEADROOM = 8
#: These sum many terms inside, which no tensor's range shows.
ACCUMULATING = {
    "ReduceSum",
    "ReduceMean",
    "ReduceL2",
    "GlobalAveragePool",
    "LayerNormalization",
    "InstanceNormalization",
}
#: These state their output's type in an attribute.
TYPED = {"Cast", "ConstantOfShape"}


def _data_inputs(node: ir.Node) -> list[tuple[int, ir.Value]]:
    """The float inputs that share the node's type. Resize takes its scales in FP32 whatever it resizes."""
    inputs = node.inputs[:1] if node.op_type == "Resize" else node.inputs
    return [(i, value) for i, value in enumerate(inputs) if value is not None and value.dtype in (HALF, FLOAT)]


def fp32_nodes(graph: ir.Graph, calibration: Calibration) -> dict[str, str]:
    """The nodes that must stay in FP32, by their output's name, each with the reason."""
    spectral = spectral_nodes(graph)
    reasons: dict[str, str] = {}
    guarded: set[ir.Value] = set()  # values that an epsilon too small for FP16 keeps away from zero
    for node in graph:
        constants = [array for _, value in _data_inputs(node) if (array := constant(value)) is not None]
        inputs = activations(node)
        measured = [calibration.of(value) for value in (*inputs, *filter(is_float, node.outputs))]
        epsilon = any(array.size == 1 and 0 < abs(array.item()) < SMALLEST for array in constants)
        if epsilon or (len(inputs) == 1 and inputs[0] in guarded and weights(node) is None):
            guarded.update(node.outputs)
        for reason, applies in (
            ("spectral", node in spectral),
            ("overflow", any(known is None or not known.peak * HEADROOM <= LARGEST for known in measured)),
            ("overflow", any(np.abs(array).max(initial=0, where=np.isfinite(array)) > LARGEST for array in constants)),
            ("underflow", epsilon or not guarded.isdisjoint(inputs)),
            ("long sum", node.op_type in ACCUMULATING),
            ("long sum", any((source := value.producer()) and source.op_type == "ReduceSum" for value in inputs)),
        ):
            if applies:
                reasons.setdefault(name(node.outputs[0]), reason)
    return reasons


def convert_to_fp16(model: ir.Model, in_fp32: Collection[str]) -> None:
    """Compute in FP16, but for the named nodes. The graph's input and output stay FP32."""
    graph, op = model.graph, Builder(model.graph)
    converted: dict[ir.Value, ir.Value | None] = {}

    def other_type(value: ir.Value, dtype: ir.DataType) -> ir.Value | None:
        if value not in converted:
            array = constant(value)
            if array is None:
                converted[value] = typed(op("Cast", value, to=dtype), shape(value), dtype)
            else:
                converted[value] = op.value(array.astype(dtype.numpy()))
        return converted[value]

    for node in list(graph):
        inputs = _data_inputs(node)
        dtype = FLOAT if name(node.outputs[0]) in in_fp32 or node.op_type in TYPED or not inputs else HALF
        if node.op_type in MOVES and inputs and inputs[0][1].dtype == FLOAT:
            dtype = FLOAT
        for index, value in inputs:
            if value.dtype != dtype:
                node.replace_input_with(index, other_type(value, dtype))
        for value in filter(is_float, node.outputs):
            value.type = ir.TensorType(dtype)
    if (result := graph.outputs[0]).dtype == HALF:
        graph.outputs[0] = widened = typed(op("Cast", result, to=FLOAT), shape(result))
        widened.name, result.name = result.name, widened.name
    tidy(model)


def store_weights_in_fp16(model: ir.Model) -> None:
    """Halve the file. ONNX Runtime has no FP16 arithmetic on x86, so it widens these at load."""
    op = Builder(model.graph)
    for node in list(model.graph):
        if (kernel := weights(node)) is not None and np.abs(kernel).max() <= LARGEST:
            node.replace_input_with(1, op("Cast", kernel.astype(np.float16), to=FLOAT))
    tidy(model)

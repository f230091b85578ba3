"""Running a Jetson graph on the host, with its real rounding.

ONNX Runtime computes FP16 nodes in FP32 and skips the rounding between them, which hides overflow. So the graph is
retyped to FP32, with each FP16 result cast down and up again. TensorRT rounds less often, since it fuses nodes.
"""

import numpy as np
import onnx_ir as ir

from edgesod.graph import MOVES, Builder, constant, serialise, tidy
from edgesod.quantize.fp16 import FLOAT, HALF
from edgesod.runtime.onnx_backend import OnnxBackend

#: Fused integer kernels would add the CPU's own rounding and saturation.
_UNFUSED = {"session.disable_quant_qdq": "1"}
#: A dequantized value is never stored: TensorRT multiplies the integers. The others return values they were given.
_EXACT = MOVES | {"DequantizeLinear", "Relu", "Concat", "ReduceMax", "MaxPool", "Pad"}


def round_explicitly(model: ir.Model) -> ir.Model:
    model = model.clone()
    op = Builder(model.graph)
    for value in list(model.graph.initializers.values()):
        if value.dtype == HALF and (array := constant(value)) is not None:
            value.const_value, value.type = ir.tensor(array.astype(np.float32), name=value.name), ir.TensorType(FLOAT)
    for node in list(model.graph):
        for value in [value for value in node.outputs if value.dtype == HALF]:
            value.type = ir.TensorType(FLOAT)
            if node.op_type == "Cast":
                node.attributes["to"] = ir.AttrInt64("to", FLOAT)
            if node.op_type not in _EXACT:
                uses = tuple(value.uses())
                rounded = op("Cast", op("Cast", value, to=HALF), to=FLOAT)
                for user, index in uses:
                    user.replace_input_with(index, rounded)
    tidy(model)
    return model


def simulator(model: ir.Model) -> OnnxBackend:
    return OnnxBackend(serialise(round_explicitly(model)), config=_UNFUSED)

"""The last step for each target: special operators become standard ONNX, or TensorRT plugin nodes."""

import onnx_ir as ir

from edgesod.compiler.factor_transforms import factor_transforms
from edgesod.compiler.fuse_spectral_filter import fuse_spectral_filter
from edgesod.graph import DOMAIN, Builder, operand, tidy
from edgesod.ops import SPECIAL


def expand_special(model: ir.Model, target: str) -> None:
    factor_transforms(model)
    op = Builder(model.graph)
    for node in list(model.graph):
        if node.domain == DOMAIN:
            for old, new in zip(node.outputs, SPECIAL[node.op_type].expand(node, op, target), strict=True):
                op.replace(old, new)
    tidy(model, infer=target != "cpu")  # simulating the Jetson needs every value's type


def _is_cast(node: ir.Node | None, source: ir.DataType, result: ir.DataType) -> bool:
    return (
        node is not None
        and node.op_type == "Cast"
        and (operand(node, 0).dtype, node.outputs[0].dtype) == (source, result)
    )


def _absorb_casts(node: ir.Node) -> None:
    """A plugin computes in FP32 whatever it reads, so one that stands between casts can read and write FP16 itself."""
    half, full = ir.DataType.FLOAT16, ir.DataType.FLOAT
    before = [operand(node, index).producer() for index in range(len(node.inputs))]
    after = [user for value in node.outputs for user in value.consumers()]
    if not all(_is_cast(cast, half, full) for cast in before) or not all(_is_cast(cast, full, half) for cast in after):
        return
    if any(value.is_graph_output() for value in node.outputs):
        return
    for index, source in enumerate(filter(None, before)):
        node.replace_input_with(index, source.inputs[0])
    for cast in after:
        cast.outputs[0].replace_all_uses_with(operand(cast, 0))
    for value in node.outputs:
        value.type = ir.TensorType(half)


def mark_plugins(model: ir.Model) -> None:
    """TensorRT's parser finds a plugin by op type and these attributes; before 10.10 it ignores the domain."""
    fuse_spectral_filter(model)
    for node in model.graph:
        if node.domain == DOMAIN:
            _absorb_casts(node)
            node.attributes.add(ir.AttrString("plugin_version", "1"))
            node.attributes.add(ir.AttrString("plugin_namespace", DOMAIN))
    tidy(model)

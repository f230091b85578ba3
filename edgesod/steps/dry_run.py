"""`edgesod export --dry-run`: how each special operator would be lowered."""

from typing import Any

import onnx_ir as ir

from edgesod.compiler.factor_transforms import is_factored
from edgesod.compiler.lower_special import mark_plugins
from edgesod.graph import DOMAIN, attributes_of, constant, name, shape
from edgesod.ops import dynamic_conv, fft


def _describe(node: ir.Node, plugins: set[str]) -> dict[str, Any] | None:
    if node.op_type == fft.OP_TYPE:
        flags = attributes_of(node)
        kind = f"{'i' * flags['inverse']}{'r' * flags['onesided']}fft{'2' * (flags['rank'] == 2)}"
        cpu = native = "factored matrix products" if is_factored(node) else "matrix products"
        plugin = f"{'FFT' if node.name in plugins else 'SpectralFilter'} plugin"
    elif node.op_type == dynamic_conv.OP_TYPE:
        kind, cpu, native, plugin = "per-plane convolution", "run-time Conv", "shifted copies", "DynamicConv plugin"
    elif node.op_type == "Conv" and constant(node.inputs[1]) is None:
        kind, cpu, native, plugin = "per-sample convolution", *["run-time Conv"] * 3
    else:
        return None
    return {
        "module": name(node.outputs[0]).rpartition("/")[0] or "(top)",
        "operator": kind,
        "input_shape": list(shape(node.inputs[0])),
        "cpu": cpu,
        "jetson_native": native,
        "jetson_plugins": plugin,
    }


def special_operators(graph: ir.Model) -> list[dict[str, Any]]:
    mark_plugins(marked := graph.clone())
    plugins = {node.name or "" for node in marked.graph if node.domain == DOMAIN}
    return [row for node in graph.graph if (row := _describe(node, plugins))]

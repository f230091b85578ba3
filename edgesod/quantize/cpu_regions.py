"""Which nodes of the CPU's graph are integer.

Once a map is integer it stays so through sums, gates, pooling, resizing and concatenation, so that maps are not
converted between layers. For ONNX Runtime, a group with too little work to pay for its conversions stays in float.
"""

import math
from collections.abc import Collection

import onnx_ir as ir

from edgesod.compiler.interpolation import enlarges_bilinearly
from edgesod.graph import MIN_CHANNELS, activations, constant, macs, shape
from edgesod.quantize.cpu_kernels import is_channel_mean
from edgesod.quantize.regions import activated, layers, spectral_nodes

#: Fused with the DQ before and the Q after them.
ARITHMETIC = {"Add", "Mul", "Concat", "AveragePool", "GlobalAveragePool", "LeakyRelu"}
#: Run on the integers as they are, so their output keeps their input's scale.
SELECTING = {"MaxPool", "ReduceMax", "Resize", "Slice", "Split", "DepthToSpace"}
#: In ONNX Runtime, converting an element and its layout takes the time that INT8 saves on this many MACs.
MACS_PER_CONVERSION = 50


def is_map(value: ir.Value) -> bool:
    sides = shape(value)
    return len(sides) == 4 and sides[1] >= MIN_CHANNELS and sides[2] * sides[3] > 1


def results(node: ir.Node) -> list[ir.Value]:
    """What an integer node hands on as integers."""
    if node.op_type in SELECTING:
        return list(node.outputs if node.op_type == "Split" else node.outputs[:1])
    return [activated(node)]


def _operands(node: ir.Node) -> list[ir.Value]:
    """The maps that must be integer if `node` is; none if it has no integer kernel."""
    inputs = activations(node)
    if node.op_type in SELECTING or is_channel_mean(node):
        with_indices = node.op_type != "Split" and any(one.uses() for one in node.outputs[1:])
        plain = node.attributes.get_string("mode", "") != "cubic" and not with_indices
        return [value for value in inputs[:1] if plain and is_map(value)]
    # A constant is rounded to one scale, which is exact for a number and fine for a map that is added.
    fixed = [array for value in node.inputs if (array := constant(value)) is not None]
    suits = all(array.size == 1 or (node.op_type == "Add" and math.prod(array.shape[2:]) > 1) for array in fixed)
    if node.op_type not in ARITHMETIC or not suits or not any(map(is_map, inputs)):
        return []
    return inputs if node.op_type == "Concat" else list(filter(is_map, inputs))


def integer_nodes(graph: ir.Graph, in_float: Collection[str], unrounded: Collection[ir.Node] = ()) -> list[ir.Node]:
    """In the graph's order. The `unrounded` layers read integers, but give floats."""
    nodes, spectral = {node for key, node in layers(graph).items() if key not in in_float}, spectral_nodes(graph)
    values, rounded = set[ir.Value](), {node.inputs[0] for node in nodes}
    for node in graph:
        operands = [] if node in spectral else _operands(node)
        if values.intersection(operands) and all(value in values or value in rounded for value in operands):
            nodes.add(node)
        if node in nodes and node.op_type != "MatMul" and node not in unrounded:
            values.update(results(node))
    # Where a result will be rounded anyway, rounding one operand is less work than restoring another, and a map is
    # less work to round before it is enlarged.
    for node in reversed(graph):
        if node.op_type in ("Add", "Mul", "Concat", "Resize") and node not in nodes and node not in spectral:
            users, operands = results(node)[0].consumers(), _operands(node)
            less_work = values.intersection(operands) or (operands and enlarges_bilinearly(node))
            if users and all(user in nodes for user in users) and less_work:
                nodes.add(node)
    return [node for node in graph if node in nodes]


def _groups(nodes: list[ir.Node]) -> list[set[ir.Node]]:
    """Nodes that hand each other integers, or that share a conversion."""
    group_of = {node: {node} for node in nodes}
    touching: dict[ir.Value, ir.Node] = {}
    for node in nodes:
        for value in (*activations(node), *results(node)):
            own, other = group_of[node], group_of[touching.setdefault(value, node)]
            if own is not other:
                larger, smaller = sorted((own, other), key=len, reverse=True)
                larger |= smaller
                group_of |= dict.fromkeys(smaller, larger)
    return list({id(group): group for group in group_of.values()}.values())


def _pays(group: set[ir.Node]) -> bool:
    made = {value for node in group for value in results(node)}
    entering = {value for node in group for value in activations(node)} - made
    leaving = {value for value in made if value.is_graph_output() or not group.issuperset(value.consumers())}
    # A depthwise layer, whose kernel has one input, is no quicker in INT8.
    work = sum(macs(node) for node in group if node.op_type in ("Conv", "MatMul") and shape(node.inputs[1])[1] > 1)
    return work >= MACS_PER_CONVERSION * sum(math.prod(shape(value)) for value in entering | leaving)


def slower_layers(graph: ir.Graph) -> list[str]:
    """Those that INT8 would slow down in ONNX Runtime. A count decides, so that an export is repeatable."""
    idle = {node for group in _groups(integer_nodes(graph, ())) if not _pays(group) for node in group}
    return [key for key, node in layers(graph).items() if node in idle]


def quantized_values(graph: ir.Graph) -> set[ir.Value]:
    """Every tensor whose range some plan could ask for."""
    return {value for node in integer_nodes(graph, ()) for value in (*activations(node), *results(node))}

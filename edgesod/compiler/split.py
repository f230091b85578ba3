"""Cut the CPU's graph into the parts that `schedule` asks for, each a graph of its own.

A cut must not come between nodes that the runtime fuses. So it falls only on integers, which are dequantized anew in
each part that reads them, or on a value that several nodes read. A graph that rounds nothing to integers can bear a
sum in another order, and may also be cut where branches meet.
"""

from collections.abc import Collection, Iterator, Sequence

import onnx_ir as ir

from edgesod.compiler.costs import INTEGER, PER_NODE, SLOW_INTEGER, time_alone, time_shared
from edgesod.compiler.halve import can_halve, halve
from edgesod.compiler.schedule import Task, schedule
from edgesod.graph import TO_FIRST, TO_LAST, Builder, name, producer, shape, tidy, typed


def _can_cut(graph: ir.Graph) -> bool:
    """A user's network may hold branches, loops, or values whose size is known only when it runs."""
    used = (value for node in graph for value in node.outputs if value.uses())
    return not any(graph.subgraphs()) and all(one.shape is not None and one.shape.is_static() for one in used)


def _copied_nodes(graph: ir.Graph) -> set[ir.Node]:
    """What each part that needs it does for itself: dequantizing, and all that does not depend on the image."""
    fixed = set[ir.Node]()
    for node in graph:
        if all(one is None or one.is_initializer() or one.producer() in fixed for one in node.inputs):
            fixed.add(node)
    restoring = {node for node in graph if node.op_type == "DequantizeLinear"}
    return (fixed | restoring) - {value.producer() for value in graph.outputs}


def _sources(node: ir.Node, copied: Collection[ir.Node]) -> Iterator[ir.Value]:
    for value in node.inputs:
        if value is not None and not value.is_initializer():
            before = value.producer()
            yield from _sources(before, copied) if before is not None and before in copied else [value]


def _blocks(graph: ir.Graph, copied: Collection[ir.Node]) -> list[list[ir.Node]]:
    """Groups of nodes that stay together, each after those that it reads."""
    last, rounds = dict[ir.Node, ir.Node](), any(node.op_type == "QuantizeLinear" for node in graph)
    for node in reversed(graph):
        if node not in copied:
            readers = {user for value in node.outputs for user in value.consumers()}
            reader = readers.pop() if len(readers) == 1 else None
            if reader is None or reader in copied or (not rounds and len({*_sources(reader, copied)}) > 1):
                last[node] = node
            else:
                last[node] = last[reader]
    blocks: dict[ir.Node, list[ir.Node]] = {node: [] for node in graph if last.get(node) is node}
    for node in reversed(last):
        blocks[last[node]].append(node)
    return list(blocks.values())


def _tasks(
    blocks: Sequence[Sequence[ir.Node]], copied: Collection[ir.Node], even_batch: bool, rate: float
) -> list[Task]:
    places = {value: place for place, block in enumerate(blocks) for node in block for value in node.outputs}
    tasks = []
    for place, block in enumerate(blocks):
        needs = {places.get(value, place) for node in block for value in _sources(node, copied)} - {place}
        alone, shared = (sum(time(node, rate) for node in block) for time in (time_alone, time_shared))
        half = (alone + PER_NODE * len(block)) / 2 if even_batch and all(map(can_halve, block)) else None
        tasks.append(Task(tuple(needs), alone, shared, half))
    return tasks


def _is_integer_map(value: ir.Value) -> bool:
    return value.dtype == ir.DataType.UINT8 and len(shape(value)) == 4


def _hand_over_channels_last(graph: ir.Graph) -> None:
    """That is how the runtime keeps integer maps, so these transposes cancel against its own."""
    op = Builder(graph)
    for index, value in enumerate(graph.outputs):
        if _is_integer_map(value):
            sides = [shape(value)[axis] for axis in TO_LAST]
            turned = op("Transpose", value, perm=TO_LAST)
            graph.outputs[index] = typed(turned, sides, ir.DataType.UINT8, f"{name(value)}.last")
    for index, value in enumerate(graph.inputs):
        if _is_integer_map(value):
            graph.inputs[index] = last = ir.val(f"{name(value)}.last", value.dtype, [shape(value)[i] for i in TO_LAST])
            value.replace_all_uses_with(op("Transpose", last, perm=TO_FIRST))


def _results(graph: ir.Graph, own: Collection[ir.Node], copied: Collection[ir.Node]) -> list[ir.Value]:
    """What the rest of the graph reads of these nodes."""
    read = {value for node in graph if node not in own and node not in copied for value in _sources(node, copied)}
    return [
        value for node in graph if node in own for value in node.outputs if value in read or value.is_graph_output()
    ]


def _part(model: ir.Model, own: set[ir.Node], copied: Collection[ir.Node]) -> ir.Model:
    graph, own = model.graph, own.difference(copied)
    sources = (value for node in graph if node in own for value in _sources(node, copied))
    inputs = list(dict.fromkeys(value for value in sources if value.producer() not in own))
    part = ir.Model(ir.convenience.extract(graph, inputs, _results(graph, own, copied)), ir_version=model.ir_version)
    _hand_over_channels_last(part.graph)
    tidy(part)
    return part


def split(whole: ir.Model) -> list[list[ir.Model]]:
    """Steps of one part, or of two that run side by side. There are none if that would not pay."""
    tidy(model := whole.clone(), infer=True)
    if not _can_cut(graph := model.graph):
        return []
    copied, even_batch, op = _copied_nodes(graph), shape(graph.inputs[0])[0] % 2 == 0, Builder(graph)
    blocks, steps, joins = _blocks(graph, copied), list[list[set[ir.Node]]](), set[ir.Node]()
    for kind, parts in schedule(*(_tasks(blocks, copied, even_batch, rate) for rate in (INTEGER, SLOW_INTEGER))):
        own = [{node for place in part for node in blocks[place]} for part in parts]
        if kind == "halves":
            nodes = [node for node in graph if node in own[0]]
            own, joining = halve(op, nodes, _results(graph, own[0], copied))
            joins |= joining
        steps.append(own)
    if (last := producer(graph.outputs[0])) in joins:
        steps.append([{last}])
    tidy(model)
    copied = _copied_nodes(graph) | joins - {last}
    return [[_part(model, own, copied) for own in step] for step in steps]

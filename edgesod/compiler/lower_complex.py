"""Rewrite a captured program so that no tensor is complex and every FFT is our FFT operator.

Each node that takes or gives a complex value is traced again on (real, imaginary) pairs, and the trace takes its place.
So is each of the few real operators among the `HELPERS`.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._pytree import tree_flatten, tree_map_only

from edgesod.compiler.complex_rules import HELPERS, SHORTCUTS, ComplexTensor, OnPairs
from edgesod.compiler.origins import first_line, origin
from edgesod.errors import InputError

aten = torch.ops.aten

#: What stands for a node: one real node, the two parts of a complex one, or a list of such for several results.
Lowered = fx.Node | tuple[fx.Node, fx.Node] | list[Any]


def _is_complex(node: fx.Node) -> bool:
    return any(isinstance(value, Tensor) and value.is_complex() for value in tree_flatten(node.meta.get("val"))[0])


def _changes_complex_in_place(node: fx.Node) -> bool:
    """Also through a view, as `z.real[..., 0] = 0` does."""
    if not isinstance(node.target, torch._ops.OpOverload) or not node.target._schema.is_mutable:
        return False
    while not _is_complex(node):
        schema = getattr(node.target, "_schema", None)
        aliases = node.target is operator.getitem or (schema and any(one.alias_info for one in schema.returns))
        if not aliases or not isinstance(source := node.args[0], fx.Node):
            return False
        node = source
    return True


def _split_stored(program: ExportedProgram, node: fx.Node) -> Lowered:
    """Store a complex parameter, buffer or constant as a real one with a last axis of two."""
    (key,) = (spec.target for spec in program.graph_signature.input_specs if spec.arg.name == node.name)
    assert key is not None
    store: dict[str, Any] = program.state_dict if key in program.state_dict else program.constants
    real = torch.view_as_real(store[key].detach().resolve_conj().to(torch.complex64)).clone()
    store[key] = nn.Parameter(real) if isinstance(store[key], nn.Parameter) else real
    node.meta = {"val": node.meta["val"].fake_mode.from_tensor(real, static_shapes=True)}
    with node.graph.inserting_before(next(one for one in node.graph.nodes if one.op != "placeholder")):
        parts = tuple(node.graph.call_function(aten.select.int, (node, -1, index)) for index in (0, 1))
    for index, part in enumerate(parts):
        part.meta["val"] = node.meta["val"][..., index]
    return parts[0], parts[1]


def _retrace(node: fx.Node, lowered: dict[fx.Node, Lowered]) -> Lowered:
    """Insert the real-valued form of `node` ahead of it."""
    sources = tree_flatten([lowered.get(source, source) for source in node.all_input_nodes])[0]

    def run(*tensors: Tensor) -> Any:
        supply = iter(tensors)
        given = {
            source: ComplexTensor(next(supply), next(supply))
            if isinstance(lowered.get(source), tuple)
            else next(supply)
            for source in node.all_input_nodes
        }
        args, kwargs = tree_map_only(fx.Node, given.__getitem__, (node.args, node.kwargs))
        with OnPairs():  # type: ignore[no-untyped-call]
            result = SHORTCUTS.get(node.target, node.target)(*args, **kwargs)  # type: ignore[operator]
        return tree_map_only(
            ComplexTensor, lambda z: (z.re, z.im), list(result) if isinstance(result, tuple) else result
        )

    examples = [torch.empty(source.meta["val"].shape, dtype=source.meta["val"].dtype) for source in sources]
    trace = make_fx(run, tracing_mode="fake")(*examples)
    for stored in trace.graph.find_nodes(op="get_attr"):  # a number that PyTorch's own rules made a tensor of
        number = getattr(trace, stored.target)
        with trace.graph.inserting_before(stored):
            filled = trace.graph.call_function(
                aten.full.default, (number.shape, number.item()), {"dtype": number.dtype}
            )
        stored.replace_all_uses_with(filled, propagate_meta=True)
    trace.graph.eliminate_dead_code()
    copies = dict(zip(trace.graph.find_nodes(op="placeholder"), sources, strict=True))
    with node.graph.inserting_before(node):
        results = node.graph.graph_copy(trace.graph, copies)
    for copy in set(copies.values()) - set(sources):
        copy.meta = node.meta | {"val": copy.meta.get("val")}
    parts = iter(tree_flatten(results)[0])

    def collect(value: Any) -> Lowered:
        if not isinstance(value, Tensor):
            return list(map(collect, value))
        return (next(parts), next(parts)) if value.is_complex() else next(parts)

    return collect(node.meta["val"])


def lower_complex(program: ExportedProgram) -> ExportedProgram:
    if any(map(_changes_complex_in_place, program.graph.nodes)):
        program = program.run_decompositions({})
    graph = program.graph
    lowered: dict[fx.Node, Lowered] = {}
    for node in list(graph.nodes):
        touched = _is_complex(node) or any(source in lowered for source in node.all_input_nodes)
        if not touched and node.target not in HELPERS:
            continue
        try:
            if node.op == "placeholder":
                lowered[node] = _split_stored(program, node)
            elif node.target is operator.getitem:
                lowered[node] = lowered[node.args[0]][node.args[1]]  # type: ignore[index]
            elif node.target is aten._assert_tensor_metadata.default:
                lowered[node] = []
            elif isinstance(node.target, torch._ops.OpOverload):
                lowered[node] = _retrace(node, lowered)
            else:
                raise NotImplementedError("a complex tensor cannot be an output, or pass a change of mode")
        except (AssertionError, AttributeError, RuntimeError, StopIteration, TypeError) as error:
            problem = f"Cannot lower the complex operation {node.target} in {origin(node)}"
            reason = "it has no form on real pairs" if "dispatch" in str(error) else first_line(error)
            raise InputError(f"{problem}: {reason}") from error
        if isinstance(real := lowered[node], fx.Node):
            node.replace_all_uses_with(real)
    for node in reversed(lowered):
        if node.op != "placeholder":
            graph.erase_node(node)
    program.graph_module.recompile()
    return program

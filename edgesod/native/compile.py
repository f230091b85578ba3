"""From an ONNX graph to machine code, through LLVM."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common

from edgesod.graph import only_consumer, shape
from edgesod.native.detours import Detours, Part
from edgesod.native.driver import Step, write_driver
from edgesod.native.expressions import FLOAT, Expr, Load, UnsupportedError, walk
from edgesod.native.kernel import Kernel, write_kernel
from edgesod.native.memory import lay_out
from edgesod.native.program import Program, allocate, is_cheap
from edgesod.native.rules import RULES
from edgesod.native.rules.pointwise import FUNCTIONS
from edgesod.native.values import Call, is_constant, margin_for, rounds, sides, suits_kernels, varying
from edgesod.runtime.executable import Cpu, Executable, aligned, llvm

#: A longer expression is stored, since it would outgrow the registers and then the stack.
MAX_PARTS = 150


def _joins_again(value: ir.Value) -> bool:
    """Whether all its readers feed one function of each element, as in x · sigmoid(x). One kernel then has them all."""

    def way(node: ir.Node | None) -> Iterator[ir.Node]:
        while node and node.op_type in FUNCTIONS and sides(node.outputs[0]) == sides(value):
            yield node
            node = only_consumer(node.outputs[0])

    return not value.is_graph_output() and bool(set.intersection(*(set(way(node)) for node in value.consumers())))


def _is_cut_up(value: ir.Value) -> bool:
    """As into queries, keys and values. The parts of a map are better stored together, inside one margin."""
    return len(sides(value)) != 4 and all(node.op_type in ("Slice", "Gather") for node in value.consumers())


def _lower(node: ir.Node, program: Program, values: dict[ir.Value, Expr]) -> dict[ir.Value, Expr]:
    results = RULES[node.op_type](Call(node, program, values))
    results, lowered = results if isinstance(results, list) else [results], {}
    if any(value.uses() for value in node.outputs[len(results) :]):
        raise UnsupportedError(f"a {node.op_type} that gives indices or statistics")
    for value, x in zip(node.outputs, results, strict=False):
        x = program.reshape(x, sides(value))
        shared = len(value.consumers()) + value.is_graph_output() > 1 and not _joins_again(value)
        shared = shared and not (_is_cut_up(value) and is_cheap(x))
        lowered[value] = program.settle(x, margin_for(value)) if shared or len(list(walk(x))) > MAX_PARTS else x
    return lowered


def plan(model: ir.Model, cpu: Cpu) -> tuple[Program, list[Part], Load, Load]:
    """The kernels and detours of a graph with one input and one output, and the memory of those two."""
    common.ShapeInferencePass()(model := model.clone())
    (image,), (maps,), program = model.graph.inputs, model.graph.outputs, Program(cpu, rounds(model))
    source, target = (allocate(sides(value), FLOAT) for value in (image, maps))
    values: dict[ir.Value, Expr] = {image: source}
    detours = Detours(model, program, values)
    for node in (node for node in model.graph if not is_constant(node.outputs[0])):
        if not node.domain and node.op_type in RULES and all(map(suits_kernels, (*varying(node), node.outputs[0]))):
            for value in varying(node):
                detours.provide(value)
            with suppress(UnsupportedError):
                values |= _lower(node, program, values)
        if node.outputs[0] not in values:
            detours.defer(node)
    detours.provide(maps)
    if maps not in values:
        raise UnsupportedError("a result that does not depend on the image")
    program.write([(target, values[maps])])
    return program, detours.parts, source, target


def _function(kernel: Kernel) -> str:
    start, _, body = kernel.body.partition("\n")
    pointers = (
        f"%at{index} = getelementptr ptr, ptr %operands, i64 {index}\n%p{index} = load ptr, ptr %at{index}"
        for index in range(len(kernel.operands))
    )
    head = f"define internal void {kernel.name}(ptr %operands, i64 %first, i64 %end) #0 {{"
    return "\n".join([head, start, *pointers, body, "ret void", "}"])


def write_module(kernels: Sequence[Kernel], cpu: Cpu) -> str:
    distinct, steps, operands = dict[str, Kernel](), list[Step](), 0
    for kernel in kernels:
        distinct |= {one.body: one for one in (*kernel.stages, kernel)}
        steps.append(Step(kernel.name, operands, kernel.tasks, kernel.cycles))
        operands += len(kernel.operands)
    driver, declarations = write_driver(steps)
    declarations = declarations.union(*(kernel.declarations for kernel in distinct.values()))
    # On Intel's chips, LLVM would otherwise keep to half of each register.
    attributes = f'attributes #0 = {{ nounwind "prefer-vector-width"="{32 * cpu.lanes}" }}'
    return "\n".join([*sorted(declarations), *map(_function, distinct.values()), driver, attributes, "!0 = !{}"])


def target_machine(cpu: Cpu) -> Any:
    target = llvm().Target.from_default_triple()
    return target.create_target_machine(cpu.name, cpu.features, opt=2, reloc="pic", codemodel="small")


def compile_graph(model: ir.Model, cpu: Cpu) -> Executable:
    """Raises `UnsupportedError` for a graph that cannot be shared out among kernels and detours."""
    program, parts, source, target = plan(model, cpu)
    kernels = [write_kernel(work) for work in program.kernels]
    touched = [[buffer for buffer, _ in kernel.operands] for kernel in kernels]
    for part in reversed(parts):
        touched.insert(part.step, part.buffers)
    memory = lay_out(touched, source.buffer, target.buffer)
    places = [(*memory.places[buffer], start) for kernel in kernels for buffer, start in kernel.operands]
    (module := llvm().parse_assembly(write_module(kernels, cpu))).verify()
    (constants := aligned(len(memory.constants)))[:] = np.frombuffer(memory.constants, np.uint8)
    return Executable(
        constants=constants,
        code=target_machine(cpu).emit_object(module),
        operands=[(region, offset + start) for region, offset, start in places],
        fills=memory.fills,
        scratch=memory.scratch,
        private=memory.private,
        steps=len(kernels),
        detours=[part.placed(memory.places) for part in parts],
        input_shape=source.shape,
        output_shape=shape(model.graph.outputs[0]),
    )

"""Nodes without a kernel. ONNX Runtime runs them between two kernels, on tensors in the machine code's own memory."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from edgesod.graph import name, serialise, shape
from edgesod.native.expressions import Buffer, Expr, UnsupportedError, strided, view
from edgesod.native.program import Program
from edgesod.native.values import KINDS, sides, varying
from edgesod.runtime.executable import Detour, Port, stored_as


def _dtype(value: ir.Value) -> np.dtype[np.generic]:
    if value.dtype is None:
        raise UnsupportedError("a tensor of unknown type")
    return np.dtype(value.dtype.numpy())


@dataclass(frozen=True)
class Part:
    """A detour, before its buffers have their places."""

    step: int
    operators: list[str]
    graph: Buffer
    inputs: Mapping[ir.Value, Buffer]
    outputs: Mapping[ir.Value, Buffer]

    @property
    def buffers(self) -> list[Buffer]:
        return [self.graph, *self.inputs.values(), *self.outputs.values()]

    def placed(self, places: Mapping[Buffer, tuple[int, int]]) -> Detour:
        def ports(own: Mapping[ir.Value, Buffer]) -> dict[str, Port]:
            return {name(value): (places[buffer][1], _dtype(value).name, shape(value)) for value, buffer in own.items()}

        return {
            "step": self.step,
            "operators": self.operators,
            "graph": (places[self.graph][1], self.graph.size),
            "inputs": ports(self.inputs),
            "outputs": ports(self.outputs),
        }


class Detours:
    """A node waits until a kernel needs what follows from it, so that neighbours make one detour."""

    def __init__(self, model: ir.Model, program: Program, values: dict[ir.Value, Expr]) -> None:
        self._model, self._program, self._values = model, program, values
        self._waiting, self._dense, self.parts = set[ir.Node](), dict[ir.Value, Buffer](), list[Part]()

    def defer(self, node: ir.Node) -> None:
        if node.domain or any(one.type == ir.AttributeType.GRAPH for one in node.attributes.values()):
            raise UnsupportedError(f"the operator {node.op_type}")
        self._waiting.add(node)

    def _stored(self, value: ir.Value) -> Buffer:
        if value not in self._dense:
            self._dense[value] = self._program.store(self._values[value], -1).buffer
        return self._dense[value]

    def _receive(self, value: ir.Value) -> Buffer:
        own = sides(value)
        self._dense[value] = buffer = Buffer(math.prod(own) * stored_as(_dtype(value)).itemsize)
        if value.dtype in KINDS:
            self._values[value] = view(buffer, KINDS[value.dtype], strided(own, KINDS[value.dtype]))
        return buffer

    def _leading_to(self, value: ir.Value) -> list[ir.Node]:
        """The waiting nodes that it depends on, in the graph's order. They wait no longer."""
        found, makers = set[ir.Node](), [value.producer()]
        while makers:
            if (node := makers.pop()) in self._waiting and node not in found:
                found.add(node)
                makers += (one.producer() for one in varying(node))
        self._waiting -= found
        return [node for node in self._model.graph if node in found]

    def provide(self, value: ir.Value) -> None:
        if value.producer() not in self._waiting:
            return
        own = set(nodes := self._leading_to(value))
        inputs = {one: self._stored(one) for node in nodes for one in varying(node) if one.producer() not in own}
        made = (one for node in nodes for one in node.outputs)
        outputs = {one: self._receive(one) for one in made if one is value or not own.issuperset(one.consumers())}
        graph = ir.convenience.extract(self._model.graph, list(inputs), list(outputs))
        content = np.frombuffer(serialise(ir.Model(graph, ir_version=self._model.ir_version)), np.uint8)
        operators = [node.op_type for node in nodes]
        self.parts.append(Part(len(self._program.kernels), operators, Buffer(len(content), content), inputs, outputs))

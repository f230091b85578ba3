"""The float graph lowered for each target, at a precision."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
from onnx_ir.passes import common

from edgesod.bundle import CPU_GRAPH, NATIVE_GRAPH, PLAIN_GRAPH, PLUGIN_GRAPH
from edgesod.compiler.chunk_attention import chunk_attention
from edgesod.compiler.lower_special import expand_special, mark_plugins
from edgesod.compiler.pool_on_cpu import pool_on_cpu
from edgesod.compiler.tune_for_cpu import tune_for_cpu
from edgesod.graph import DOMAIN, macs, name, serialise
from edgesod.quantize.cpu_qdq import insert_cpu_qdq
from edgesod.quantize.cpu_regions import slower_layers
from edgesod.quantize.fp16 import convert_to_fp16, fp32_nodes, store_weights_in_fp16
from edgesod.quantize.regions import layers
from edgesod.quantize.scales import Calibration
from edgesod.quantize.simulate import simulator
from edgesod.quantize.stretch import stretch_channels
from edgesod.quantize.tensorrt_qdq import insert_tensorrt_qdq
from edgesod.quantize.uneven import ends, even_out, find_uneven
from edgesod.runtime.executable import Executable
from edgesod.runtime.native_backend import NativeBackend
from edgesod.runtime.onnx_backend import Backend, OnnxBackend, count_threads


@dataclass(frozen=True)
class Lowered:
    target: str
    #: By file name. The first is standard ONNX, and is the one that is judged.
    graphs: dict[str, ir.Model]
    #: What stays in float, for the manifest.
    facts: dict[str, Any]
    #: The first graph, compiled for this CPU.
    code: Executable | None = None

    @property
    def name(self) -> str:
        return next(iter(self.graphs))

    @property
    def judged(self) -> ir.Model:
        return self.graphs[self.name]

    def backend(self) -> Backend:
        if self.code:
            return NativeBackend(self.code, count_threads(None))
        return OnnxBackend(serialise(self.judged)) if self.target == "cpu" else simulator(self.judged)


def _int8_facts(model: ir.Model, in_float: Collection[str], slower: Collection[str] = ()) -> dict[str, Any]:
    candidates = layers(model.graph)
    integer = {node for key, node in candidates.items() if key not in in_float and key not in slower}
    products = [node for node in model.graph if node.op_type in ("Conv", "MatMul")]
    return {
        "int8_layers": len(integer),
        "int8_mac_share": sum(map(macs, integer)) / max(sum(map(macs, products)), 1),
        "float_layers": [key for key in candidates if key in in_float and key not in slower],
        "slower_layers": list(slower),
        "small_layers": [node.outputs[0].name for node in products if node not in candidates.values()],
    }


def _round_plainly(model: ir.Model, calibration: Calibration, in_float: Collection[str]) -> None:
    uneven = find_uneven(model.graph, calibration)
    calibration = stretch_channels(model, even_out(model, calibration, uneven, in_float), in_float)
    insert_cpu_qdq(model, calibration, in_float, plain=True, unrounded=ends(uneven))


def lower(
    source: ir.Model,
    target: str,
    precision: str,
    calibration: Calibration,
    in_float: Collection[str] = (),
    plain: bool = False,
) -> Lowered:
    """`in_float` names the layers that an INT8 graph leaves in float. FP32 reads nothing from `calibration`.

    The CPU's graph is in the forms that suit ONNX Runtime, or `plain`, for compiling to machine code.
    """
    model, facts = source.clone(), {}
    if target == "cpu":
        pool_on_cpu(model)
        chunk_attention(model)
        if precision == "int8" and plain:  # machine code rounds a result as it stores it, which costs little
            facts = _int8_facts(source, in_float)
            _round_plainly(model, calibration, in_float)
        elif precision == "int8":  # ONNX Runtime would round an uneven map before its activation
            in_float = {*in_float, *(name(node.outputs[0]) for node in ends(find_uneven(model.graph, calibration)))}
            facts = _int8_facts(source, in_float, slower := slower_layers(model.graph))
            in_float = {*in_float, *slower}
            insert_cpu_qdq(model, stretch_channels(model, calibration, in_float), in_float)
        elif precision == "fp16":
            store_weights_in_fp16(model)
        tune_for_cpu(model, plain)
        expand_special(model, target)
        common.DeduplicateInitializersPass()(model)  # the runtime's time to load grows with their number
        return Lowered(target, {PLAIN_GRAPH if plain else CPU_GRAPH: model}, facts)
    if precision != "fp32":
        facts["fp32_nodes"] = wide = fp32_nodes(model.graph, calibration)
        if precision == "int8":
            in_float = {*in_float, *wide}
            facts |= _int8_facts(source, in_float)
            calibration = even_out(model, calibration, find_uneven(model.graph, calibration), in_float)
            insert_tensorrt_qdq(model, stretch_channels(model, calibration, in_float), in_float)
        convert_to_fp16(model, wide)
    special = any(node.domain == DOMAIN for node in model.graph)
    mark_plugins(plugins := model.clone())
    expand_special(model, target)
    return Lowered(target, {NATIVE_GRAPH: model, PLUGIN_GRAPH: plugins if special else model}, facts)

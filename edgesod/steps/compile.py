"""From a network to its float graph, which is held to PyTorch before anything is quantized."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch import Tensor, nn

from edgesod.bundle import INPUT
from edgesod.compiler.capture import capture
from edgesod.compiler.fold_constants import fold_constants
from edgesod.compiler.lower_special import expand_special
from edgesod.compiler.origins import first_line, origin_of_error
from edgesod.compiler.simplify import passes, simplify
from edgesod.data.images import Floats, Pixels
from edgesod.errors import InputError
from edgesod.graph import MOVES, is_float, name, operand, serialise, tidy
from edgesod.quantize.scales import Calibration
from edgesod.runtime.onnx_backend import Backend, OnnxBackend, open_session
from edgesod.runtime.overlap import chunks
from edgesod.runtime.predictor import Predictor, input_batch
from edgesod.steps.targets import Lowered, lower

#: In probability, at the 99.9th percentile: spectral code is ill-conditioned at single pixels.
FLOAT_TOLERANCE = 1e-3


class TorchBackend:
    def __init__(self, module: nn.Module, input_shape: tuple[int, ...]) -> None:
        self.module, self.input_shape = module.eval(), input_shape

    def __call__(self, batch: Floats) -> Floats:
        try:
            with torch.no_grad():
                probability: Floats = self.module(torch.tensor(batch)).numpy()
        except InputError:
            raise
        except Exception as error:  # a user's code may raise anything
            where = origin_of_error(error, self.module)
            raise InputError(
                f"On an input of {batch.shape}, the network fails in {where}: {first_line(error)}"
            ) from error
        return probability


@dataclass(frozen=True)
class Compiled:
    graph: ir.Model
    #: The CPU's graph in FP32, and how far it is from PyTorch.
    fp32: Lowered
    error: float
    #: The work that was left after each pass.
    passes: list[dict[str, object]]
    #: The ranges that training learned, by the name of their tensor.
    learned: dict[str, float]


def _errors(expected: Floats, actual: Floats) -> Floats:
    """Per image."""
    return np.percentile(np.nan_to_num(np.abs(expected - actual), nan=1.0).reshape(len(expected), -1), 99.9, axis=1)


def _plain(graph: ir.Model) -> ir.Model:
    expand_special(graph := graph.clone(), "cpu")
    return graph


def _first_wrong_module(module: nn.Module, graph: ir.Model, batch: Floats) -> str:
    """The first module, in order of return, whose output no value of its part of the graph equals."""
    seen: list[tuple[str, Floats]] = []

    def keep(path: str, _module: nn.Module, _inputs: object, output: object) -> None:
        if isinstance(output, Tensor) and output.dtype == torch.float32:
            seen.append((path, output.detach().numpy().copy()))

    paths = {path.removeprefix("net."): one for path, one in module.named_modules() if "." in path}
    hooks = [one.register_forward_hook(partial(keep, path)) for path, one in paths.items()]
    TorchBackend(module, batch.shape)(batch)
    for hook in hooks:
        hook.remove()
    probe = _plain(graph)
    values = {name(value): value for node in probe.graph for value in node.outputs if is_float(value)}
    probe.graph.outputs.clear()
    probe.graph.outputs.extend(value for key, value in values.items() if "/" in key)
    tidy(probe)
    results = dict(
        zip(map(name, probe.graph.outputs), open_session(serialise(probe)).run(None, {INPUT: batch}), strict=True)
    )
    calls = Counter(path for path, _ in seen)
    for path, expected in seen:
        own = [
            x for key, x in results.items() if re.match(rf"{re.escape(path)}[./]", key) and x.shape == expected.shape
        ]
        limit = FLOAT_TOLERANCE * (np.abs(expected).max() + 1e-6)
        if own and calls[path] == 1 and not any(_errors(expected, x).max() <= limit for x in own):
            return f"module {path} ({type(paths[path]).__name__})"
    return "the top module's own code"


def _blame(reference: TorchBackend, batch: Floats, expected: Floats) -> str:
    """Compile again, and compare after every step."""
    if _errors(expected, reference(batch)).max() > FLOAT_TOLERANCE:
        return "The network itself gives another map each time. Is dropout or noise left on in eval mode?"
    graph = capture(reference.module, batch.shape)
    for step in passes(graph):
        if _errors(expected, OnnxBackend(serialise(_plain(graph)))(batch)).max() > FLOAT_TOLERANCE:
            if step != fold_constants.__name__:
                return f"The first pass that differs is {step}."
            return (
                f"It differs as captured, first in {_first_wrong_module(reference.module, graph, batch)}. "
                "A usual cause is the angle of, or a division by, an amplitude that is only rounding noise, "
                "or a choice such as topk among scores that are all but equal."
            )
    return "The first pass that differs is the lowering for the CPU."


def _refuse_second_sigmoid(graph: ir.Model) -> None:
    node = graph.graph.outputs[0].producer()
    node = node and operand(node, 0).producer()
    while node is not None and node.op_type in MOVES | {"Resize"}:
        node = operand(node, 0).producer()
    if node is not None and node.op_type in ("Sigmoid", "Softmax"):
        raise InputError(f"The network ends in a {node.op_type.lower()}, so it gives no logits. Pass --probabilities.")


def _by_tensor(graph: ir.Model, ranges: Mapping[str, float]) -> dict[str, float]:
    """A tensor has one scale, so where several layers read it, the widest of their ranges."""
    learned: dict[str, float] = {}
    for node in graph.graph:
        if node.op_type == "Conv" and (path := name(node.outputs[0]).rpartition("/")[0]) in ranges:
            key = name(operand(node, 0))
            learned[key] = max(ranges[path], learned.get(key, 0))
    return learned


def compile_float(predictor: Predictor, images: Sequence[Pixels], ranges: Mapping[str, float]) -> Compiled:
    """`predictor` runs the network in PyTorch. The graph must match it on `images`, and on a flat one.

    `ranges` are a checkpoint's.
    """
    reference, images = predictor.backend, [*images, np.full((8, 8, 3), 90, np.uint8)]
    assert isinstance(reference, TorchBackend)
    batches = [
        input_batch(chunk, predictor.preprocessing, predictor.batch) for chunk in chunks(images, predictor.batch)
    ]
    wanted = list(map(reference, batches))
    if not all(np.isfinite(maps).all() for maps in wanted):
        raise InputError("In PyTorch, the network gives NaN on a flat or an ordinary image, so no graph can match it.")
    learned = _by_tensor(graph := capture(reference.module, reference.input_shape), ranges)
    savings = simplify(graph, keep_scales=bool(ranges))
    _refuse_second_sigmoid(graph)
    fp32 = lower(graph, "cpu", "fp32", Calibration({}, ""))
    try:
        backend: Backend = fp32.backend()
    except Exception as error:  # ONNX Runtime's errors share no base class
        raise InputError(f"ONNX Runtime cannot run this network: {first_line(error)}") from error
    errors = [float(_errors(expected, backend(batch)).max()) for batch, expected in zip(batches, wanted, strict=True)]
    if (furthest := max(errors)) > FLOAT_TOLERANCE:
        worst = errors.index(furthest)
        cause = _blame(reference, batches[worst], wanted[worst])
        raise InputError(
            f"The float graph is {furthest:.2g} from PyTorch in probability, so no bundle was written. {cause}"
        )
    return Compiled(graph, fp32, furthest, savings, learned)


def as_json(compiled: Compiled) -> dict[str, Any]:
    return {"float_match": {"error": compiled.error, "tolerance": FLOAT_TOLERANCE}, "passes": compiled.passes}

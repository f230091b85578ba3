"""From a PyTorch module to a raw ONNX graph, `image` in and `probability` out."""

import ast
import io
import logging
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, fx, nn

from edgesod.bundle import INPUT, OUTPUT
from edgesod.compiler.lower_complex import lower_complex
from edgesod.compiler.origins import first_line, origin, origin_of_error
from edgesod.errors import InputError
from edgesod.graph import IR_VERSION, OPSET

_CLAMPS = {getattr(torch.ops.aten, name).default for name in ("clamp", "clamp_", "clip", "clip_")}


class Probability(nn.Module):
    """What a bundle computes. Of several outputs the first is the prediction, and the rest serve only training."""

    def __init__(self, net: nn.Module) -> None:
        super().__init__()
        self.net = net

    def forward(self, image: Tensor) -> Tensor:
        logits = self.net(image)
        return torch.sigmoid(logits if isinstance(logits, Tensor) else logits[0])


@contextmanager
def quiet() -> Iterator[None]:
    """The exporter warns about its own internals, which a user can do nothing about."""
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):  # a failed trace prints its whole graph
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(level)


def _name_by_module(graph: ir.Graph) -> None:
    """Name each value `<module path>/<operator>_<n>`. Rewrites keep these names, and calibration is keyed by them."""
    seen: Counter[str] = Counter()
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2].removeprefix("net").removeprefix(".") if len(scopes) > 1 else ""
        for value in node.outputs:
            stem = f"{module}/{node.op_type}"
            value.name = f"{stem}_{seen[stem]}"
            seen[stem] += 1
        node.name = node.outputs[0].name
    graph.inputs[0].name, graph.outputs[0].name = INPUT, OUTPUT


def _trace(module: nn.Module, input_shape: Sequence[int]) -> torch.export.ExportedProgram:
    try:
        return torch.export.export(module.eval(), (torch.zeros(*input_shape),))
    except InputError:
        raise
    except Exception as error:  # a user's code may raise anything
        cause = "it depends on the image's values" if "data-dependent" in str(error) else first_line(error)
        raise InputError(f"Cannot capture {origin_of_error(error, module)} as a fixed graph: {cause}") from error


def _match_bounds(program: torch.export.ExportedProgram) -> torch.export.ExportedProgram:
    """The exporter fails on `x.clamp(0, 0.5)`, where only one bound is written as a whole number."""
    for node in program.graph.nodes:
        if node.target in _CLAMPS and {type(bound) for bound in node.args[1:]} == {int, float}:
            node.args = (node.args[0], *map(float, node.args[1:]))
    program.graph_module.recompile()
    return program


def _translate(program: torch.export.ExportedProgram) -> torch.onnx.ONNXProgram | None:
    try:
        return torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
    except torch.onnx.OnnxExporterError as error:
        cause, culprit = error.__cause__, None
        while cause is not None:  # the exporter's frames hold the node that it was at
            nodes = [frame.f_locals.get("node") for frame, _ in traceback.walk_tb(cause.__traceback__)]
            culprit = next((node for node in nodes if isinstance(node, fx.Node)), culprit)
            cause = cause.__cause__
        if culprit is None:
            raise InputError(f"Cannot write the network as ONNX: {first_line(error.__cause__ or error)}") from error
        raise InputError(f"ONNX has no form of the operation {culprit.target} in {origin(culprit)}.") from error


def capture(module: nn.Module, input_shape: Sequence[int]) -> ir.Model:
    with quiet(), torch.no_grad():
        exported = _translate(_match_bounds(lower_complex(_trace(module, input_shape))))
    assert exported is not None
    model: ir.Model = exported.model
    model.ir_version, model.producer_name, model.producer_version = IR_VERSION, "edgesod", None
    common.InlinePass()(model)
    _name_by_module(model.graph)
    # The metadata holds stack traces, and so the paths of the exporting machine.
    common.ClearMetadataAndDocStringPass()(model)
    for value in (*model.graph.inputs, *model.graph.initializers.values(), *model.graph.outputs):
        value.metadata_props.clear()
    return model

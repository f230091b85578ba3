"""From a PyTorch module to a raw ONNX graph, `image` in and `probability` out."""

import ast
import logging
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import onnx_ir as ir
import torch
from onnx_ir.passes import common
from torch import Tensor, nn

from edgesod.bundle import INPUT, OUTPUT
from edgesod.compiler.lower_complex import lower_complex
from edgesod.graph import IR_VERSION, OPSET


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
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        logger.setLevel(level)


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


def capture(module: nn.Module, input_shape: Sequence[int]) -> ir.Model:
    with quiet(), torch.no_grad():
        program = torch.export.export(module.eval(), (torch.zeros(*input_shape),))
        lower_complex(program)
        exported = torch.onnx.export(program, opset_version=OPSET, optimize=False, verbose=False)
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

"""A bundle's network under Torch-TensorRT, which is what one would run on the device without edgesod."""

import inspect
from importlib import import_module
from typing import Any

import torch

from edgesod.bundle import Bundle
from edgesod.data.images import Floats
from edgesod.evaluate.reference import Reference
from edgesod.files import PathLike
from edgesod.runtime.onnx_backend import Backend
from edgesod.runtime.predictor import Predictor
from edgesod.steps.subject import Subject

DEVICE = "cuda"
torch_tensorrt = import_module("torch_tensorrt")


class _Compiled:
    def __init__(self, net: torch.nn.Module, input_shape: tuple[int, ...], half: bool) -> None:
        compile_program, example = torch_tensorrt.dynamo.compile, torch.zeros(input_shape, device=DEVICE)
        options: dict[str, Any] = {"enabled_precisions": {torch.float32, torch.float16}}
        if "enable_autocast" in inspect.signature(compile_program).parameters:  # it replaced weak typing
            options = {"enable_autocast": True, "autocast_low_precision_type": torch.float16}
        program = torch.export.export(net.eval().to(DEVICE), (example,))
        self._module, self.input_shape = compile_program(program, [example], **(options if half else {})), input_shape

    def __call__(self, batch: Floats) -> Floats:
        with torch.inference_mode():
            return self._module(torch.from_numpy(batch).to(DEVICE)).float().sigmoid().cpu().numpy()


def torch_tensorrt_baseline(bundle: Bundle, weights: PathLike | None) -> tuple[Backend | None, dict[str, Any]]:
    """It runs in FP16 beside an INT8 bundle, since its own INT8 needs a quantizer. Its failure is a result too."""
    manifest = bundle.manifest
    subject = Subject.behind(bundle, weights)
    net, preprocessing = subject.module.net, subject.reference.preprocessing
    half, reference = manifest["precision"] != "fp32", Reference.read(bundle)
    facts = {"name": f"Torch-TensorRT {torch_tensorrt.__version__}", "precision": "fp16" if half else "fp32"}
    try:
        compiled = _Compiled(net, (manifest["batch"], 3, *preprocessing.size), half)
        distance = reference.distance(Predictor(compiled, preprocessing))
    except Exception as error:
        return None, facts | {"failed": f"{type(error).__name__}: {error}"[:500]}
    return compiled, facts | {"failed": None, "distance": distance, "tolerance": reference.tolerance}

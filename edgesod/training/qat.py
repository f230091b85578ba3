"""Quantization-aware fine-tuning: NVIDIA Model Optimizer rounds each layer's weights and input as a Jetson will.

Model Optimizer fixes an input's range at calibration. A learned factor g around its quantizer, g·Q(x / g), lets the
range learn too: the straight-through gradient of that is the one of learned step size quantization.
"""

import io
import math
import warnings
from collections.abc import Iterable
from contextlib import redirect_stdout
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from edgesod.errors import InputError
from edgesod.graph import MIN_CHANNELS
from edgesod.tensorfile import Arrays

#: In the name of everything that Model Optimizer adds to a network.
QUANTIZER = "_quantizer"
#: A range must move by tens of percent at a rate that moves a weight by a thousandth.
PACE = 10
CONFIG = {
    "quant_cfg": [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*weight_quantizer", "cfg": {"num_bits": 8, "axis": 0, "type": "dynamic"}},
        {"quantizer_name": "*input_quantizer", "cfg": {"num_bits": 8, "axis": None, "pass_through_bwd": False}},
    ],
    "algorithm": "max",
}


def _factor(quantizer: nn.Module) -> Tensor:
    return (PACE * quantizer.get_parameter("log_factor")).exp()


def _divide(quantizer: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    return inputs[0] / _factor(quantizer)


def _multiply(quantizer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    return output * _factor(quantizer)


def add_quantizers(net: nn.Module, batches: Iterable[Tensor]) -> None:
    """To the convolutions that export puts in INT8, with first ranges from `batches`."""
    try:
        # Model Optimizer 0.49 decorates one function with torch.jit.script, which PyTorch lacks. It runs undecorated.
        with warnings.catch_warnings(), patch.object(torch.jit, "script", lambda function: function, create=True):
            warnings.simplefilter("ignore")
            from modelopt.torch import quantization
    except ImportError as error:
        raise InputError(f"--qat needs NVIDIA Model Optimizer ({error}). In the clone: pip install '.[qat]'") from error
    layers = set()

    def note(layer: nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        if max(inputs[0].shape[1], output.shape[1]) >= MIN_CHANNELS and output[0, 0].numel() > 1:
            layers.add(layer)

    def calibrate(model: nn.Module) -> None:
        for batch in batches:
            model(batch)

    hooks = [layer.register_forward_hook(note) for layer in net.modules() if isinstance(layer, nn.Conv2d)]
    with redirect_stdout(io.StringIO()), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        quantization.quantize(net.eval(), CONFIG, calibrate)
    for hook in hooks:
        hook.remove()
    module: Any
    for module in [one for one in net.modules() if hasattr(one, "input_quantizer")]:
        if module in layers:
            module.input_quantizer.log_factor = nn.Parameter(torch.zeros(1))
            module.input_quantizer.register_forward_pre_hook(_divide)
            module.input_quantizer.register_forward_hook(_multiply)
        else:
            quantization.disable_quantizer(module, "*")


def separate(tensors: Arrays) -> tuple[Arrays, dict[str, float]]:
    """The plain network's tensors, and the largest magnitude that each layer's input keeps, by the layer's path."""
    suffix = f".input{QUANTIZER}.log_factor"
    paths = [key.removesuffix(suffix) for key in tensors if key.endswith(suffix)]
    ranges = {
        path: tensors[f"{path}.input{QUANTIZER}._amax"].item() * math.exp(PACE * tensors[path + suffix].item())
        for path in paths
    }
    return {key: tensor for key, tensor in tensors.items() if not ranges or QUANTIZER not in key}, ranges

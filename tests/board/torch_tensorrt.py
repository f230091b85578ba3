"""A stand-in for Torch-TensorRT that runs the exported program as it is, on the CPU."""

import os
import sys
from types import SimpleNamespace

import torch

__version__ = "0.0"


def compile(program, inputs, *, enabled_precisions=None):
    if os.environ.get("FAKE_BASELINE") == "fail":
        raise NotImplementedError("no converter for aten._fft_r2c")
    return program.module()


dynamo = SimpleNamespace(compile=compile)
sys.modules["edgesod.baseline"].DEVICE = torch.device("cpu")

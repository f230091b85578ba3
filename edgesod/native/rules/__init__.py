"""Each ONNX operator as an expression of its inputs' expressions."""

from edgesod.native.rules import layers, places, pointwise, resizing, sampling

RULES = pointwise.RULES | places.RULES | resizing.RULES | sampling.RULES | layers.RULES

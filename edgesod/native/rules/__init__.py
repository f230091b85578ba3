"""Each ONNX operator as an expression of its inputs' expressions."""

from edgesod.native.rules import layers, places, pointwise

RULES = pointwise.RULES | places.RULES | layers.RULES

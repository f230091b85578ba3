"""Operators that ONNX lacks. A special one has a schema, a NumPy `reference` and an `expand` into standard ONNX."""

from edgesod.ops import dynamic_conv, fft, spectral_filter

SPECIAL = {module.OP_TYPE: module for module in (fft, spectral_filter, dynamic_conv)}

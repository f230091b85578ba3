"""The special operators. Each module holds one schema, a NumPy `reference` and an `expand` into standard ONNX."""

from edgesod.ops import dynamic_conv, fft

SPECIAL = {fft.OP_TYPE: fft, dynamic_conv.OP_TYPE: dynamic_conv}

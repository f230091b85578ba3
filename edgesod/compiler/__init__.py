"""From a PyTorch module to an ONNX graph per target. Nothing here knows a network by name."""

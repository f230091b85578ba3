"""Parse an ONNX file as a strongly typed network and build an engine with TensorRT-RTX, which needs no GPU."""

import sys

import tensorrt_rtx as trt

logger = trt.Logger(trt.Logger.ERROR)
builder = trt.Builder(logger)
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
if not parser.parse_from_file(sys.argv[1]):
    sys.exit("\n".join(str(parser.get_error(i)) for i in range(parser.num_errors)))
engine = builder.build_serialized_network(network, builder.create_builder_config())
if engine is None:
    sys.exit("The build failed.")
print(engine.nbytes)

"""Print what NVIDIA's parser hands to a plugin creator, for each one-node graph of a folder.

TensorRT-RTX aborts on a real plugin, so the creator records its call and then declines.
"""

import json
import os
import sys
from pathlib import Path

import numpy as np
import tensorrt_rtx as trt

TYPES = {False: trt.PluginFieldType.INT32, True: trt.PluginFieldType.FLOAT32}
calls = []


class Recorder(trt.IPluginCreatorV3One):
    def __init__(self, name, attributes):
        super().__init__()
        self.name, self.plugin_version, self.plugin_namespace = name, "1", "edgesod"
        fields = [trt.PluginField(key, np.array([]), TYPES[is_float]) for key, is_float in attributes.items()]
        self.field_names = trt.PluginFieldCollection(fields)

    def create_plugin(self, name, fields, phase):
        calls.append([self.name, {field.name: [field.type.name, field.data.tolist()] for field in fields}])
        raise RuntimeError("recorded")


creators = [Recorder(*schema) for schema in json.loads(sys.argv[1]).items()]
builder = trt.Builder(logger := trt.Logger(trt.Logger.INTERNAL_ERROR))
for creator in creators:
    trt.get_plugin_registry().register_creator(creator, "edgesod")
for path in sorted(Path(sys.argv[2]).glob("*.onnx")):
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    trt.OnnxParser(network, logger).parse(path.read_bytes())
print(json.dumps(calls), flush=True)
os._exit(0)  # the registry would outlive the creators

"""Load a plugin library in TensorRT's lean runtime, which needs no GPU, and have it create every case's plugin."""

import sys
from importlib import import_module

import numpy as np

from cases import CASES

import_module("tensorrt_lean_libs")
trt = import_module("tensorrt_lean_bindings")
registry = trt.get_plugin_registry()
if not registry.load_library(sys.argv[1]):
    sys.exit("The library does not load.")
for case in CASES:
    values = {k: np.array(v, "f4" if isinstance(v, float) else "i4", ndmin=1) for k, v in case.attributes.items()}
    fields = [trt.PluginField(k, v, getattr(trt.PluginFieldType, v.dtype.name.upper())) for k, v in values.items()]
    creator = registry.get_creator(case.op_type, "1", "edgesod")
    plugin = creator.create_plugin(case.op_type, trt.PluginFieldCollection(fields), trt.TensorRTPhase.RUNTIME)
    if plugin.get_capability_interface(trt.PluginCapabilityType.CORE).plugin_name != case.op_type:
        sys.exit(f"{case} gave another plugin.")
print(f"{len(CASES)} plugins were created in tensorrt-lean {trt.__version__}")

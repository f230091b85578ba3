"""A stand-in for TensorRT, whose engine is the host's simulation of the graph.

FAKE_PLUGINS and FAKE_NATIVE make that graph's engine "slow", "wrong", "nan" or "crash".
"""

import os
import time
from pathlib import Path
from types import SimpleNamespace as Object

import fake_driver
import numpy as np
import onnx
import onnx_ir as ir

from edgesod.compiler.lower_special import expand_special
from edgesod.quantize.simulate import simulator

fake_driver.install()
__version__ = os.environ.get("FAKE_VERSION", "10.3.0")
NetworkDefinitionCreationFlag, BuilderFlag = Object(STRONGLY_TYPED=1), Object(TF32=6)
libraries = []


class Logger(Object):
    WARNING = 2

    def __init__(self, level):
        pass


def get_plugin_registry():
    return Object(load_library=lambda path: libraries.append(Path(path).read_bytes()) or len(libraries) == 1)


def OnnxParser(network, logger):  # noqa: N802
    return Object(parse=lambda graph: network.append(graph) or True)


def Builder(logger):  # noqa: N802
    config = Object(
        clear_flag=lambda flag: None,
        create_timing_cache=lambda timings: Object(serialize=lambda: timings + b"."),
        set_timing_cache=lambda cache, ignore_mismatch: True,
    )
    return Object(
        create_network=lambda flags: [] if flags == 2 else None,
        create_builder_config=lambda: config,
        build_serialized_network=lambda network, config: memoryview(network[0]),
    )


def Runtime(logger):  # noqa: N802
    return Object(deserialize_cuda_engine=deserialise)


def deserialise(engine):
    model, plugins = ir.from_proto(onnx.load_from_string(engine)), b"plugin_namespace" in engine
    fault = os.environ.get("FAKE_PLUGINS" if plugins else "FAKE_NATIVE")
    if plugins and not libraries:
        return None
    if fault == "crash":
        os.abort()
    expand_special(model, "jetson")
    backend, addresses = simulator(model), {}
    shapes = {value.name: value.shape.numpy() for value in (*model.graph.inputs, *model.graph.outputs)}

    def run():
        image, result = (np.frombuffer(fake_driver.memory[addresses[k]], np.float32).reshape(shapes[k]) for k in shapes)
        result[:] = np.roll(backend(image), 3 * (fault == "wrong"), 3)
        result[0, 0, 0, 0] *= np.nan if fault == "nan" else 1
        time.sleep(0.02 * (fault == "slow"))

    context = Object(
        set_tensor_address=lambda name, address: addresses.update({name: address}) or True,
        execute_async_v3=lambda stream: not fake_driver.submit(stream, run),
    )
    return Object(create_execution_context=lambda: context, get_tensor_shape=shapes.get)

"""Building and running a TensorRT engine, by the one path that serves 10.3 to 11.x. No other file calls TensorRT."""

import functools
from importlib import import_module
from pathlib import Path
from typing import Any

from edgesod.bundle import INPUT, OUTPUT
from edgesod.data.images import Floats
from edgesod.errors import DeviceError, InputError
from edgesod.runtime.cuda import Replay
from edgesod.runtime.onnx_backend import check_shape

OLDEST = (10, 3)


def import_tensorrt() -> Any:
    try:
        trt = import_module("tensorrt")
    except ImportError as error:
        raise InputError(f"TensorRT cannot be imported ({error}). `edgesod doctor` gives the fix.") from error
    if tuple(map(int, trt.__version__.split(".")[:2])) < OLDEST:
        raise InputError(f"TensorRT {trt.__version__} is too old. Install 10.3 or later, as in JetPack 6.1.")
    return trt


@functools.cache
def _logger(trt: Any) -> Any:
    """TensorRT keeps the first logger that it is given for the whole process."""
    return trt.Logger(trt.Logger.WARNING)


@functools.cache
def load_plugins(trt: Any, library: Path) -> None:
    """Once per process: the registry refuses plugins that it already has."""
    if not trt.get_plugin_registry().load_library(str(library)):
        raise DeviceError(f"TensorRT cannot load {library}. Delete it, and run `edgesod build` again.")


def build_engine(trt: Any, graph: bytes, timings: bytes = b"") -> tuple[bytes, bytes]:
    """A plain engine, and the timing cache with what this build has added."""
    builder = trt.Builder(_logger(trt))
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, _logger(trt))
    if not parser.parse(graph):
        errors = "; ".join(str(parser.get_error(index)) for index in range(parser.num_errors))
        raise DeviceError(f"TensorRT's parser refuses the graph: {errors}")
    config = builder.create_builder_config()
    config.clear_flag(trt.BuilderFlag.TF32)  # its 10-bit products would undo what the graph keeps in FP32
    cache = config.create_timing_cache(timings)
    if cache is None or not config.set_timing_cache(cache, False):  # damaged, or from another device
        config.set_timing_cache(cache := config.create_timing_cache(b""), False)
    if (engine := builder.build_serialized_network(network, config)) is None:
        raise DeviceError("TensorRT cannot build the graph. Its log says why.")
    return bytes(engine), bytes(cache.serialize())


class TensorRTBackend:
    def __init__(self, engine: bytes) -> None:
        trt = import_tensorrt()
        self._runtime = trt.Runtime(_logger(trt))
        self._engine = self._runtime.deserialize_cuda_engine(engine)
        context = None if self._engine is None else self._engine.create_execution_context()
        if context is None:
            raise DeviceError("TensorRT cannot load the engine. Its log says why.")

        def enqueue(source: int, result: int, stream: int) -> None:
            bound = context.set_tensor_address(INPUT, source) and context.set_tensor_address(OUTPUT, result)
            if not bound or not context.execute_async_v3(stream):
                raise DeviceError("TensorRT cannot run the engine. Its log says why.")

        self.input_shape, output_shape = (tuple(self._engine.get_tensor_shape(name)) for name in (INPUT, OUTPUT))
        self._replay = Replay(self.input_shape, output_shape, enqueue)

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        return self._replay(batch)

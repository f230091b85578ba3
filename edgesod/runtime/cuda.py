"""The GPU, through the driver API of NVIDIA's cuda-bindings: what it is, and how to run a fixed job on it."""

import math
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from ctypes import c_float
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.errors import DeviceError, InputError


def _driver() -> Any:
    try:
        from cuda.bindings import driver
    except ImportError as error:
        raise InputError(
            "cuda-bindings is not installed. Run deploy/install.sh, or `edgesod doctor` for help."
        ) from error
    return driver


def _call(function: str, *arguments: object) -> Any:
    """The bindings return a status, and then any result."""
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        raise DeviceError(f"{function} failed with {status.name}.")
    return results[0] if results else None


def describe_gpu() -> dict[str, str]:
    """The first visible GPU. CUDA_VISIBLE_DEVICES picks another."""
    attribute = _driver().CUdevice_attribute
    try:
        _call("cuInit", 0)
    except RuntimeError as error:  # also what the bindings raise where there is no driver
        raise InputError(f"CUDA finds no GPU ({error}). Run `edgesod doctor`.") from error
    device = _call("cuDeviceGet", 0)
    parts = (
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
        attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
    )
    return {
        "name": _call("cuDeviceGetName", 256, device).split(b"\0")[0].decode(),
        "capability": ".".join(str(_call("cuDeviceGetAttribute", part, device)) for part in parts),
        "multiprocessors": str(
            _call("cuDeviceGetAttribute", attribute.CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device)
        ),
    }


class Replay:
    """One FP32 tensor in and one out, through pinned buffers on one stream. Copies and work replay as a CUDA graph.

    `enqueue` takes the addresses of input and output on the GPU, and the stream.
    """

    def __init__(
        self, input_shape: Sequence[int], output_shape: Sequence[int], enqueue: Callable[[int, int, int], None]
    ) -> None:
        self._lock, self._enqueue = threading.Lock(), enqueue  # the graph points into what `enqueue` holds
        self._cleanup = ExitStack()
        weakref.finalize(self, self._cleanup.close)
        _call("cuInit", 0)
        # The primary context is the one that TensorRT and the plugins use.
        self._context = _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", 0))
        _call("cuCtxSetCurrent", self._context)
        self._stream = self._own("cuStreamDestroy", "cuStreamCreate", _driver().CUstream_flags.CU_STREAM_NON_BLOCKING)
        (self._input, source), (self._output, result) = self._buffers(input_shape), self._buffers(output_shape)

        def work() -> None:
            _call("cuMemcpyHtoDAsync", source, self._input.ctypes.data, self._input.nbytes, self._stream)
            enqueue(int(source), int(result), int(self._stream))
            _call("cuMemcpyDtoHAsync", self._output.ctypes.data, result, self._output.nbytes, self._stream)

        self._input.fill(0)
        work()  # the first run may allocate and plan, which a capture does not allow
        _call("cuStreamSynchronize", self._stream)
        _call("cuStreamBeginCapture", self._stream, _driver().CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
        try:
            work()
        finally:
            graph = self._own("cuGraphDestroy", "cuStreamEndCapture", self._stream)
        self._graph = self._own("cuGraphExecDestroy", "cuGraphInstantiate", graph, 0)

    def _own(self, release: str, make: str, *arguments: object) -> Any:
        resource = _call(make, *arguments)
        self._cleanup.callback(getattr(_driver(), release), resource)
        return resource

    def _buffers(self, shape: Sequence[int]) -> tuple[NDArray[np.float32], Any]:
        """A pinned array, and as much memory on the GPU."""
        count = math.prod(shape)
        pinned = (c_float * count).from_address(self._own("cuMemFreeHost", "cuMemHostAlloc", 4 * count, 0))
        return np.ctypeslib.as_array(pinned).reshape(shape), self._own("cuMemFree", "cuMemAlloc", 4 * count)

    def __call__(self, batch: NDArray[np.float32]) -> NDArray[np.float32]:
        with self._lock:
            _call("cuCtxSetCurrent", self._context)  # each thread has its own current context
            np.copyto(self._input, batch)
            _call("cuGraphLaunch", self._graph, self._stream)
            _call("cuStreamSynchronize", self._stream)
            return self._output.copy()

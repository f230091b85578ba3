"""Running a graph that `edgesod.native` compiled for this CPU."""

import copy
import ctypes
import itertools
import math
from functools import cache, partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from edgesod.data.images import Floats
from edgesod.runtime.executable import (
    CONSTANTS,
    ENTRY,
    FINISHED,
    IMAGE,
    LINE,
    MAPS,
    PRIVATE,
    SCRATCH,
    Bytes,
    Detour,
    Executable,
    Port,
    aligned,
    llvm,
    stored_as,
)
from edgesod.runtime.helper import beside
from edgesod.runtime.onnx_backend import check_shape, open_session

#: Each thread looks at every other's share of each kernel, so there is a limit to how many share an image.
MAX_THREADS = 16

Addresses = NDArray[np.int64]

_libraries = itertools.count()


@cache
def _linker() -> Any:
    # The older linker may put code and its literals further apart than an instruction can reach.
    return llvm().create_lljit_compiler(use_jit_link=True)


def _workspace(executable: Executable, threads: int) -> tuple[Bytes, Addresses]:
    """Scratch, and each thread's operands. The threads' private regions follow the scratch."""
    scratch = aligned(executable.scratch + threads * executable.private)
    for offset, length, word in executable.fills:
        scratch[offset : offset + 4 * length].view(np.int32)[:] = word
    bases, (regions, offsets) = np.zeros((threads, PRIVATE + 1), np.int64), np.array(executable.operands).T
    bases[:, SCRATCH], bases[:, CONSTANTS] = scratch.ctypes.data, executable.constants.ctypes.data
    bases[:, PRIVATE] = bases[:, SCRATCH] + executable.scratch + np.arange(threads) * executable.private
    return scratch, np.ascontiguousarray(bases[:, regions] + offsets)


def _tensor(scratch: Bytes, port: Port) -> NDArray[Any]:
    offset, dtype, shape = port
    return np.frombuffer(scratch.data, stored_as(dtype), math.prod(shape), offset).reshape(shape)


class _OpenDetour:
    def __init__(self, detour: Detour, constants: Bytes, threads: int) -> None:
        (start, length), self.step = detour["graph"], detour["step"]
        self._session = open_session(constants[start : start + length].tobytes(), threads)
        self._inputs, self._outputs = detour["inputs"], detour["outputs"]

    def __call__(self, scratch: Bytes) -> None:
        feeds = {key: _tensor(scratch, port).astype(port[1], copy=False) for key, port in self._inputs.items()}
        for port, result in zip(self._outputs.values(), self._session.run(list(self._outputs), feeds), strict=True):
            _tensor(scratch, port)[...] = result


class NativeBackend:
    """Any number of callers may use one at once. The result does not depend on the number of `threads`."""

    def __init__(self, executable: Executable, threads: int) -> None:
        self._executable, self.input_shape = executable, tuple(executable.input_shape)
        self._threads, self._idle = min(threads, MAX_THREADS), list[tuple[Bytes, Addresses]]()
        self._new_workspace = partial(_workspace, executable, self._threads)
        #: The operands that lie in each call's own arrays: their number, whether it is in the maps, and their offset.
        self._moving = [
            (number, region == MAPS, offset)
            for number, (region, offset) in enumerate(executable.operands)
            if region in (IMAGE, MAPS)
        ]
        builder = llvm().JITLibraryBuilder().add_object_img(executable.code).add_current_process().export_symbol(ENTRY)
        self._library = builder.link(_linker(), f"edgesod{next(_libraries)}")
        self._entry = ctypes.CFUNCTYPE(None, *[ctypes.c_void_p] * 2, *[ctypes.c_int64] * 4)(self._library[ENTRY])
        self._detours = self._open_detours()

    def _open_detours(self) -> list[_OpenDetour]:
        return [_OpenDetour(one, self._executable.constants, self._threads) for one in self._executable.detours]

    def alone(self) -> "NativeBackend":
        """The same code and memory, on each caller's own thread only."""
        narrow = copy.copy(self)
        narrow._threads = 1
        narrow._detours = narrow._open_detours()
        return narrow

    def _run(self, operands: Addresses, state: NDArray[np.int64], steps: range, thread: int) -> None:
        self._entry(operands[thread].ctypes.data, state.ctypes.data, thread, self._threads, steps.start, steps.stop)

    def _share(self, operands: Addresses, steps: range) -> None:
        if not steps:
            return
        state = aligned(8 * LINE * (1 + len(steps) * self._threads)).view(np.int64)
        try:
            for thread in range(1, self._threads):
                beside(partial(self._run, operands, state, steps, thread), thread)
            self._run(operands, state, steps, 0)
        finally:
            state[0] = FINISHED  # or a helper would wait for ever if this thread was interrupted

    def __call__(self, batch: Floats) -> Floats:
        check_shape(self, batch)
        executable, batch = self._executable, np.ascontiguousarray(batch, np.float32)
        try:
            scratch, operands = workspace = self._idle.pop()
        except IndexError:
            scratch, operands = workspace = self._new_workspace()
        maps = np.empty(executable.output_shape, np.float32)
        bases = batch.ctypes.data, maps.ctypes.data
        for number, is_result, offset in self._moving:
            operands[:, number] = bases[is_result] + offset
        done = 0
        for detour in self._detours:
            self._share(operands, range(done, done := detour.step))
            detour(scratch)
        self._share(operands, range(done, executable.steps))
        self._idle.append(workspace)
        return maps

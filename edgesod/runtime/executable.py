"""A graph as machine code for one kind of CPU, with its weights and its plan of memory."""

import json
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from typing import Any, TypedDict

import numpy as np
from numpy.typing import DTypeLike, NDArray

#: Changes whenever code that was compiled earlier would no longer run.
VERSION = 3
#: The regions of memory that an operand can lie in. Each thread has a private one.
SCRATCH, CONSTANTS, IMAGE, MAPS, PRIVATE = range(5)
#: A cache line, in bytes and in counters. The threads share a line that names the current kernel, or says that all
#: are finished, and then a line for each kernel and thread.
ALIGNMENT, LINE, FINISHED = 64, 8, -1
ENTRY = "edgesod_run"

Bytes = NDArray[np.uint8]


def aligned(size: int) -> Bytes:
    """Zeros that begin at a cache line."""
    room = np.zeros(size + ALIGNMENT, np.uint8)
    return room[-room.ctypes.data % ALIGNMENT :][:size]


def stored_as(dtype: DTypeLike) -> np.dtype[Any]:
    """Kernels take truth values for floats."""
    return np.dtype(np.float32 if np.dtype(dtype) == bool else dtype)


#: A dense tensor's offset in the scratch, NumPy's name for its type, and its shape.
Port = tuple[int, str, Sequence[int]]


class Detour(TypedDict):
    """A part of the graph that ONNX Runtime runs."""

    #: The number of kernels before it.
    step: int
    operators: list[str]
    #: Its offset and length among the constants.
    graph: tuple[int, int]
    inputs: dict[str, Port]
    outputs: dict[str, Port]


@dataclass(frozen=True)
class Executable:
    constants: Bytes
    #: An object file.
    code: bytes
    #: The region and offset of each operand, kernel after kernel.
    operands: Sequence[Sequence[int]]
    #: The offset, length in words and word of each stretch of scratch that must be filled once.
    fills: Sequence[Sequence[int]]
    scratch: int
    private: int
    steps: int
    detours: Sequence[Detour]
    input_shape: Sequence[int]
    output_shape: Sequence[int]

    def to_bytes(self) -> bytes:
        """The constants come first, so that they can be used where they were read to."""
        plan = json.dumps({key: value for key, value in vars(self).items() if key not in ("constants", "code")})
        ends = np.cumsum([len(self.constants), len(self.code)], dtype=np.int64)
        return b"".join([self.constants.data, self.code, plan.encode(), ends.tobytes()])

    @classmethod
    def from_bytes(cls, content: Bytes) -> "Executable":
        constants, code, plan = np.split(content[:-16], content[-16:].view(np.int64))
        return cls(constants, code.tobytes(), **json.loads(plan.tobytes()))


def describe_route(code: Executable | str) -> str:
    """For code, or for the reason why there is none."""
    if isinstance(code, str):
        return f"ONNX Runtime, as {code}"
    operators = ", ".join(sorted({one for detour in code.detours for one in detour["operators"]}))
    return f"machine code, with ONNX Runtime for some nodes ({operators})" if operators else "machine code"


@dataclass(frozen=True)
class Cpu:
    #: LLVM's names for the chip and its instructions, such as "znver3" and "+avx2,+fma".
    name: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def wide(self) -> bool:
        return all(map(self.has, ("avx512f", "avx512bw", "avx512vl", "avx512dq")))

    @property
    def lanes(self) -> int:
        """Floats in a register."""
        return 16 if self.wide else 8

    @property
    def registers(self) -> int:
        return 32 if self.wide else 16

    @property
    def vnni(self) -> bool:
        """Whether one instruction multiplies bytes and adds them up in 32 bits."""
        return self.has("avx512vnni" if self.wide else "avxvnni")


@cache
def llvm() -> Any:
    """Imported late, since the device's install has none."""
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding


@cache
def this_cpu() -> Cpu | None:
    """None where no machine code can be made or run."""
    if (platform.system(), platform.machine()) != ("Linux", "x86_64") or not find_spec("llvmlite"):
        return None
    cpu = Cpu(llvm().get_host_cpu_name(), llvm().get_host_cpu_features().flatten())
    return cpu if cpu.has("avx2") and cpu.has("fma") else None

"""Our engine builder on TensorRT-RTX, which needs no GPU."""

import sys
from pathlib import Path

import tensorrt_rtx

from edgesod.runtime.tensorrt_backend import build_engine

engine, timings = build_engine(
    tensorrt_rtx, Path(sys.argv[1]).read_bytes(), Path(sys.argv[2]).read_bytes() if sys.argv[2:] else b""
)
print(len(engine))

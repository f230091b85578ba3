"""Building the plugin library with CMake. It lives in the user's cache, so that a bundle never carries one."""

import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from edgesod.errors import DeviceError
from edgesod.files import cache_folder, packaged, sha256, write_whole

KERNELS, PLUGINS = "libedgesod_kernels.so", "libedgesod_plugins.so"
SOURCES = packaged("CMakeLists.txt").parent
#: JetPack installs CUDA here, and leaves it off the PATH.
CUDA_BIN = "/usr/local/cuda/bin"


def find_nvcc() -> str | None:
    return os.environ.get("CUDACXX") or shutil.which("nvcc") or shutil.which("nvcc", path=CUDA_BIN)


def run_cmake(folder: Path, *settings: str) -> None:
    """Configure and build in `folder`. Each setting is NAME=VALUE."""
    if not shutil.which("cmake"):
        raise DeviceError("CMake is not installed: sudo apt install cmake")
    # PyTorch's wheels bring cuFFT, which serves where the toolkit lacks it.
    wheels = [header.parents[1] for entry in sys.path for header in Path(entry).glob("nvidia/*/include/cufft.h")]
    settings = (*(f"CUFFT_ROOT={wheel}" for wheel in wheels[:1]), *settings)
    environment = os.environ | ({"CUDACXX": nvcc} if (nvcc := find_nvcc()) else {})
    configure = ["-S", str(SOURCES), "-B", str(folder), *(f"-D{setting}" for setting in settings)]
    for arguments in (configure, ["--build", str(folder), "--parallel", "3"]):
        done = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
        if done.returncode:
            raise DeviceError(f"CMake failed; `edgesod doctor` says what is missing.\n{done.stderr[-3000:]}")


def library_path(tensorrt: str, capability: str) -> Path:
    """Where the library is, once it is built from these sources for that TensorRT and GPU."""
    files = sorted(path for part in ("include", "src", "tensorrt") for path in (SOURCES / "plugins" / part).iterdir())
    digest = sha256(b"".join(path.read_bytes() for path in files))[:12]
    return cache_folder() / f"tensorrt-{tensorrt}-sm{capability.replace('.', '')}-{digest}" / PLUGINS


def build_library(tensorrt: str, capability: str) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        run_cmake(Path(scratch), f"CMAKE_CUDA_ARCHITECTURES={capability.replace('.', '')}")
        if not (built := Path(scratch, PLUGINS)).exists():
            raise DeviceError(
                "TensorRT's headers were not found: sudo apt install libnvinfer-dev, or set TENSORRT_ROOT."
            )
        write_whole(library_path(tensorrt, capability), built.read_bytes())

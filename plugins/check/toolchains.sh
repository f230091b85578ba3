#!/usr/bin/env bash
# What can be checked of the plugins and the device side without a GPU, beyond the tests. On x86-64 Debian or Ubuntu:
#
#     plugins/check/toolchains.sh BUNDLE TENSORRT_ROOT...
#
# Each TENSORRT_ROOT has TensorRT's headers in include/. It needs nvcc 13, micromamba and g++-aarch64-linux-gnu, and
# keeps about 3 GB of downloads in build/toolchains.
set -euo pipefail
bundle=$(realpath "$1")
mapfile -t roots < <(realpath "${@:2}")
cd "$(dirname "$0")/../.."
work=$PWD/build/toolchains

wheels() { [ -d "$work/$1" ] || python3 -m pip install -q --no-deps --only-binary :all: --target "$work/$1" "${@:2}"; }
build() {
  cmake -S . -B "$work/$1" --log-level=WARNING -DEDGESOD_STRICT=ON -UTENSORRT_INCLUDE_DIR "${@:2}" >/dev/null
  cmake --build "$work/$1" --parallel 2 >/dev/null
}

wheels cufft 'nvidia-cufft==12.0.*' 'nvidia-nvjitlink==13.*'
for root in "${roots[@]}"; do
  build cuda13 -DCUFFT_ROOT="$work/cufft/nvidia/cu13" -DTENSORRT_ROOT="$root"
  "$work/cuda13/adapter_check" "$work/cuda13/libedgesod_plugins.so" 2>/dev/null
  for version in 10.16 11.4; do
    wheels "lean-$version" "tensorrt-lean-cu13-bindings==$version.*" "tensorrt-lean-cu13-libs==$version.*" numpy
    PYTHONPATH=$work/lean-$version python3 plugins/check/load_in_lean.py "$work/cuda13/libedgesod_plugins.so"
  done
done

[ -d "$work/jetpack6" ] || micromamba create -qy -p "$work/jetpack6" -c conda-forge python=3.10 cuda-version=12.6 \
  cuda-nvcc-tools=12.6 cuda-nvcc-impl=12.6 cuda-cudart-dev=12.6 libcufft-dev >/dev/null
build cuda12 -DCMAKE_CUDA_COMPILER="$work/jetpack6/bin/nvcc" -DTENSORRT_ROOT="${roots[0]}"
"$work/cuda12/adapter_check" "$work/cuda12/libedgesod_plugins.so" 2>/dev/null
echo "The library builds with nvcc 12.6"

wheels arm --platform manylinux2014_aarch64 --platform manylinux_2_28_aarch64 'nvidia-cuda-runtime==13.0.*' 'nvidia-cufft==12.0.*'
arm=$work/arm/nvidia/cu13
headers=$(nvcc --dryrun -c plugins/src/spectral.cu 2>&1 | sed -n 's/^#\$ INCLUDES="-I\([^"]*\)".*/\1/p')
build aarch64 -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ \
  -DCMAKE_CUDA_HOST_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_CXX_FLAGS="-I$headers" -DCMAKE_CUDA_FLAGS="-I$headers -L$arm/lib" \
  -DCMAKE_SHARED_LINKER_FLAGS="-L$arm/lib" -DCUFFT_ROOT="$arm" -DTENSORRT_ROOT="${roots[0]}"
readelf -h "$work/aarch64/libedgesod_plugins.so" | grep -q AArch64
echo "The library builds for aarch64"

echo 'onnxruntime==1.23.*' >"$work/oldest.txt"
PIP_CONSTRAINT=$work/oldest.txt PYTHON=$work/jetpack6/bin/python CUDACXX=$work/jetpack6/bin/nvcc \
  deploy/install.sh "$work/device" >/dev/null
(cd "$work" && device/bin/python - "$bundle") <<'PYTHON'
import importlib.util, platform, sys, edgesod, onnxruntime
from edgesod.bundle import open_bundle
from edgesod.evaluate.reference import Reference

assert importlib.util.find_spec("torch") is None
reference = Reference.read(open_bundle(sys.argv[1]))
distance = reference.distance(edgesod.load(sys.argv[1], backend="cpu"))
print(f"Python {platform.python_version()}, onnxruntime {onnxruntime.__version__}, no PyTorch: distance {distance:.4f}")
assert distance <= reference.tolerance
PYTHON

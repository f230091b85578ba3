#!/usr/bin/env bash
# Install the device side of edgesod, without PyTorch: deploy/install.sh [FOLDER]
#
# JetPack's TensorRT belongs to the system's Python, so the environment is made from that one and sees its packages.
# PYTHON names another interpreter.
set -euo pipefail
repo=$(cd "$(dirname "$0")/.." && pwd)
folder=${1:-$repo/.venv-device}

if [ -n "$(ls -A "$folder" 2>/dev/null)" ] && ! grep -qs '^include-system-site-packages = true' "$folder/pyvenv.cfg"; then
  echo "$folder is in use for something else. Name another folder." >&2
  exit 2
fi
"${PYTHON:-/usr/bin/python3}" -m venv --system-site-packages "$folder" || {
  echo "Install the venv module first: sudo apt install python3-venv" >&2
  exit 2
}

cuda=$(PATH=$PATH:/usr/local/cuda/bin "${CUDACXX:-nvcc}" --version 2>/dev/null | sed -n 's/.*release \([0-9]*\).*/\1/p') || true
"$folder/bin/python" -m pip install -r "$repo/deploy/requirements.txt" "cuda-bindings==${cuda:-12}.*"
"$folder/bin/python" -m pip install --no-deps --force-reinstall "$repo"
"$folder/bin/edgesod" doctor
printf '\nNext: source %q && edgesod build BUNDLE\n' "$folder/bin/activate"

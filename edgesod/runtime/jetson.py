"""What a Jetson says of itself: its release, its power mode, and the sensors that tegrastats reads."""

import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

ROOT = Path("/")
INTERVAL_MS = 100
#: Boards that report their whole input use one of these names. An AGX Orin has only the rails that add up to it.
TOTALS, PARTS = ("VDD_IN", "VIN"), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")


def _search(pattern: str, name: str) -> re.Match[str] | None:
    path = ROOT / name
    return re.search(pattern, path.read_text(errors="replace"), re.MULTILINE) if path.is_file() else None


def release() -> tuple[int, int] | None:
    """The version of Jetson Linux (L4T), or None on any other machine."""
    found = _search(r"R(\d+) .*REVISION: (\d+)", "etc/nv_tegra_release")
    return (int(found[1]), int(found[2])) if found else None


def board() -> str | None:
    return found[0] if (found := _search(r"[^\0]+", "proc/device-tree/model")) else None


def jetpack() -> str | None:
    """From the package database: a table of releases would miss each new one."""
    found = _search(r"^Package: nvidia-jetpack(?:-runtime)?\n(?:.+\n)*?Version: (.+)", "var/lib/dpkg/status")
    return found[1] if found else None


def power_mode() -> str | None:
    """Its name, since the numbers differ from module to module."""
    if not shutil.which("nvpmodel"):
        return None
    found = re.search(
        r"NV Power Mode: *(.+)", subprocess.run(["nvpmodel", "-q"], capture_output=True, text=True).stdout
    )
    return found[1].strip() if found else None


def read_sensors(lines: Sequence[str]) -> dict[str, Any] | None:
    """Mean watts per rail and in all, and the highest temperature. A rail's first value is its present one."""
    samples: dict[str, list[float]] = {}
    for rail, milliwatts in re.findall(r"\b([A-Z][A-Z0-9_]+) (\d+)mW", "\n".join(lines)):
        samples.setdefault(rail, []).append(int(milliwatts) / 1000)
    if not samples:
        return None
    rails = {rail: statistics.fmean(values) for rail, values in samples.items()}
    counted = next((group for group in (*zip(TOTALS), PARTS) if rails.keys() >= set(group)), None)
    temperatures = [float(value) for value in re.findall(r"\w@(-?[\d.]+)C", "\n".join(lines))]
    return {
        "watts": counted and sum(rails[rail] for rail in counted),
        "rails_watts": rails,
        "temperature_c": max(temperatures, default=None),
        "samples": max(map(len, samples.values())),
    }


def measure_power(run: Callable[[], object], images: int, seconds: float) -> dict[str, Any] | None:
    """The sensors while `run`, which does that many images, is called over and over. None without tegrastats."""
    if not shutil.which("tegrastats"):
        return None
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        with subprocess.Popen(["tegrastats", "--interval", str(INTERVAL_MS)], stdout=output) as tegrastats:
            began, runs = time.perf_counter(), 0
            try:
                while (elapsed := time.perf_counter() - began) < max(seconds, 10 * INTERVAL_MS / 1000):
                    run()
                    runs += 1
            finally:
                tegrastats.terminate()
        output.seek(0)
        sensors = read_sensors([line for line in output if line.endswith("\n")][1:])  # the first predates the load
    if sensors is None:
        return None
    joules = sensors["watts"] and sensors["watts"] * elapsed / (runs * images)
    return sensors | {"joules_per_image": joules, "mode": power_mode()}

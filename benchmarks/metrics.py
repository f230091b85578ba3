"""`edgesod eval --maps` beside PySODMetrics: the same files and metrics, each as a whole process.

    python -m venv /tmp/peer && /tmp/peer/bin/pip install pysodmetrics
    python benchmarks/metrics.py MAPS MASKS /tmp/peer/bin/python

PySODMetrics gets its own environment because it holds NumPy and OpenCV back.
"""

import json
import subprocess
import sys
import time

PEER = """
import json, pathlib, sys, cv2, py_sod_metrics as sod
metrics = [sod.Smeasure(), sod.MAE(), sod.Fmeasure(), sod.Emeasure(), sod.WeightedFmeasure()]
for path in sorted(pathlib.Path(sys.argv[2]).glob("*.png")):
    saliency, mask = cv2.imread(str(pathlib.Path(sys.argv[1], path.name)), 0), cv2.imread(str(path), 0)
    for metric in metrics:
        metric.step(saliency, mask)
found = {key: value for metric in metrics for key, value in metric.get_results().items()}
print(json.dumps({"s_measure": found["sm"], "mae": found["mae"], "weighted_f": found["wfm"]}))
"""


def main(maps: str, masks: str, peer_python: str) -> None:
    for name, command in {
        "edgesod": [sys.executable, "-m", "edgesod", "eval", "--maps", maps, "--masks", masks, "--json"],
        "PySODMetrics": [peer_python, "-W", "ignore", "-c", PEER, maps, masks],
    }.items():
        start = time.perf_counter()
        scores = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        figures = ", ".join(f"{key} {scores[key]:.4f}" for key in ("s_measure", "mae", "weighted_f"))
        print(f"{name}: {time.perf_counter() - start:.1f} s, {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])

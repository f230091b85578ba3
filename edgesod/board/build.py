"""An engine from each Jetson graph, of which the faster right one is kept."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from edgesod.board import trial
from edgesod.bundle import REFERENCE, Bundle
from edgesod.errors import DeviceError, InputError, require_known
from edgesod.progress import log
from edgesod.runtime.engines import GRAPHS, Host, save_engine


def _run_trial(bundle: Bundle, ops: str, folder: Path) -> dict[str, Any]:
    log.info(f"Building the {ops} engine. This can take minutes.")
    folder.mkdir()
    command = [sys.executable, "-m", trial.__name__, str(bundle.path.resolve()), ops, str(folder)]
    # It imports what this process does, and nothing from the working folder. Standard output is for our result alone.
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(str(Path(entry).absolute()) for entry in sys.path)}
    status = subprocess.run(command, stdout=2, cwd=folder, env=environment).returncode
    if status or not (folder / trial.RESULT).exists():
        result = {"rejected": f"its process ended with status {status}"}
    else:
        result = json.loads((folder / trial.RESULT).read_bytes())
    if result["rejected"]:
        log.warning(f"REJECTED the {ops} engine: {result['rejected']}")
    return result


def build_engine(opened: Bundle, ops: str | None = None) -> dict[str, Any]:
    if ops is not None:
        require_known("--ops", ops, GRAPHS)
    # A network without special operators has the same graph twice.
    digests = {kind: opened.require(name)["sha256"] for kind, name in GRAPHS.items()}
    kinds = ["native"] if digests["plugins"] == digests["native"] else [ops] if ops else list(GRAPHS)
    for name in (REFERENCE, *map(GRAPHS.__getitem__, kinds)):
        opened.check(name)
    host = Host.here()
    opened.device_folder(host.gpu).mkdir(parents=True, exist_ok=True)  # a read-only bundle should fail before the work
    with tempfile.TemporaryDirectory() as scratch:
        trials = {kind: _run_trial(opened, kind, Path(scratch, kind)) for kind in kinds}
        if not (right := [kind for kind in kinds if not trials[kind]["rejected"]]):
            raise DeviceError(f"No engine for {opened.path} is right on this {host.gpu}, so none was kept.")
        kept = min(right, key=lambda kind: trials[kind]["latency"]["p50_ms"])
        path = save_engine(opened, host, kept, Path(scratch, kept, trial.ENGINE).read_bytes(), trials)
    return {"model": str(opened), **vars(host), "ops": kept, "engine": str(path), "trials": trials}


def can_build() -> bool:
    try:
        Host.here()
    except InputError:
        return False
    return True

"""Salient-object detection for aerial and satellite images, from PyTorch to the edge.

Each name is imported on first use, so `edgesod.load` needs no PyTorch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

_HOMES = {
    "DeviceError": "errors",
    "InputError": "errors",
    "OverBudgetError": "evaluate.drift",
    "bench": "benchmark",
    "build": "building",
    "create_model": "models.factory",
    "doctor": "board.doctor",
    "dry_run": "pipeline",
    "evaluate_bundle": "evaluate.scoring",
    "evaluate_maps": "evaluate.scoring",
    "export": "pipeline",
    "list_models": "models.catalogue",
    "load": "runtime.predictor",
    "predict_files": "field.predict",
    "write_report": "comparison",
    "train": "training.loop",
}
__all__ = list(_HOMES)

if TYPE_CHECKING:
    from edgesod.benchmark import bench as bench
    from edgesod.board.doctor import doctor as doctor
    from edgesod.building import build as build
    from edgesod.comparison import write_report as write_report
    from edgesod.errors import DeviceError as DeviceError
    from edgesod.errors import InputError as InputError
    from edgesod.evaluate.drift import OverBudgetError as OverBudgetError
    from edgesod.evaluate.scoring import evaluate_bundle as evaluate_bundle
    from edgesod.evaluate.scoring import evaluate_maps as evaluate_maps
    from edgesod.field.predict import predict_files as predict_files
    from edgesod.models.catalogue import list_models as list_models
    from edgesod.models.factory import create_model as create_model
    from edgesod.pipeline import dry_run as dry_run
    from edgesod.pipeline import export as export
    from edgesod.runtime.predictor import load as load
    from edgesod.training.loop import train as train


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'edgesod' has no attribute {name!r}")
    return getattr(import_module(f"edgesod.{_HOMES[name]}"), name)

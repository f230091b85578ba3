"""The choices of an export. The command line reads these for its help, so nothing heavy is imported."""

from dataclasses import dataclass

from edgesod.errors import require_between, require_known

PRECISIONS = ("fp32", "fp16", "int8")
TARGETS = ("cpu", "jetson")
METHODS = ("mse", "minmax", "percentile", "entropy")


@dataclass(frozen=True)
class Options:
    precision: str = "int8"
    target: str | None = None
    batch: int = 1
    max_drop: float = 0.003
    method: str = METHODS[0]
    calibration_images: int = 500

    def __post_init__(self) -> None:
        require_known("precision", self.precision, PRECISIONS)
        require_known("method", self.method, METHODS)
        for target in self.targets:
            require_known("target", target, TARGETS)
        require_between("--batch", self.batch, 1, 64)
        require_between("--max-drop", self.max_drop, 0, 1)
        require_between("--calibration-images", self.calibration_images, 1, 1_000_000)

    @property
    def targets(self) -> tuple[str, ...]:
        return TARGETS if self.target is None else (self.target,)

"""Which images calibrate, steer the search and judge. The judge's are never among the others."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from edgesod.data.datasets import Dataset, open_dataset
from edgesod.data.generated import scenes
from edgesod.data.preprocess import Preprocessing
from edgesod.data.sources import Reading
from edgesod.errors import InputError
from edgesod.evaluate.drift import Readable
from edgesod.files import PathLike
from edgesod.models.registry import CUSTOM, Network
from edgesod.quantize.record import Record
from edgesod.steps.options import Options

GENERATED = "generated scenes"
#: Fewer training images than this calibrate worse than a record does.
ENOUGH, LEAST = 32, 4
SEARCH_IMAGES = 64


@dataclass(frozen=True)
class Evidence:
    judge: Sequence[Readable]
    judge_name: str
    #: A record to use; without one, `calibration` makes one.
    record: Record | None = None
    calibration: Sequence[Readable] = ()
    calibration_name: str = GENERATED
    search: Sequence[Readable] = ()


def _from_dataset(dataset: Dataset, record: Record | None, keep_record: bool, options: Options) -> Evidence:
    pool, name = [*dataset.validation, *dataset.train], dataset.name
    if options.precision == "fp32" or (record and (keep_record or len(pool) < ENOUGH)):
        if dataset.test and (not pool or len(pool) >= ENOUGH):
            return Evidence(dataset.test, f"{name} test split", record)
        return Evidence([*pool, *dataset.test], name, record)
    if len(pool) < LEAST:
        raise InputError(
            f"Calibrating these weights needs at least {LEAST} images outside a test split, better a few hundred, "
            f"and {name} has {len(pool)}."
        )
    if dataset.test:
        judge, judge_name, rest, search = dataset.test, f"{name} test split", dataset.train, pool
    else:
        held = max(len(dataset.validation), min(ENOUGH, len(pool) // 2))
        judge, judge_name, rest, search = pool[:held], f"{name}, held out", pool[held:], pool[held:][::-1]
    return Evidence(judge, judge_name, None, rest[: options.calibration_images], name, search[:SEARCH_IMAGES])


def gather_evidence(
    network: Network,
    weights: str | None,
    preprocessing: Preprocessing,
    data: PathLike | None,
    calibration: PathLike | None,
    options: Options,
    reading: Reading = Reading(),
) -> Evidence:
    """`weights` is the checkpoint's digest, or None for an untrained network."""
    if weights is None:
        if data is not None or calibration is not None:
            raise InputError("An untrained network has no accuracy to calibrate for. Drop --data and --calibration.")
        return Evidence((), GENERATED, calibration=scenes(4))
    path = network.shipped_record if calibration is None else Path(calibration)
    record = Record.read(path) if calibration is not None or (network.size != CUSTOM and path.exists()) else None
    mismatch = record.mismatch(weights, preprocessing) if record else "does not exist"
    if mismatch and calibration is not None:
        raise InputError(f"The calibration record {calibration} {mismatch}. Pass --data DIR instead, to calibrate.")
    record = None if mismatch else record
    if data is not None:
        dataset = open_dataset(data, reading).tiled(options.calibration_images)
        return _from_dataset(dataset, record, calibration is not None, options)
    if options.precision == "int8" and (record is None or record.data == GENERATED):
        why = f"The shipped record for {network} {mismatch}" if mismatch else f"{path} comes from {GENERATED}"
        raise InputError(
            f"INT8 needs ranges from real imagery. {why}. Pass --data DIR with images like those you will fly "
            "over, or --calibration FILE from an earlier bundle."
        )
    count = ENOUGH if network.size == "edge" else 8  # a paper size takes seconds per image
    return Evidence(scenes(count), GENERATED, record, () if record else scenes(count, first=count))

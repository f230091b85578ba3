"""`edgesod train`. Each epoch is seeded by its number, so a resumed run continues as the whole one would have."""

import ctypes
import os
import platform
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from edgesod.data.datasets import Dataset, Sample, open_dataset
from edgesod.data.images import to_map
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.data.sources import Reading
from edgesod.errors import InputError, require_between
from edgesod.evaluate.metrics import score_image, summarise
from edgesod.files import PathLike
from edgesod.models.checkpoint import SHIPPED, find_weights
from edgesod.models.factory import InputSize, assemble, load_backbone, sides
from edgesod.models.registry import custom_options
from edgesod.progress import log, track
from edgesod.runtime.overlap import chunks
from edgesod.runtime.predictor import input_batch
from edgesod.training.folder import BEST, Row, RunFolder, kept_row
from edgesod.training.optimise import rate_share
from edgesod.training.pairs import Batches, Pairs, read_labelled
from edgesod.training.processes import join_group
from edgesod.training.qat import add_quantizers
from edgesod.training.recipes import make_recipe, read_values, usual_values
from edgesod.training.settings import Settings, describe_images
from edgesod.training.state import restore_state
from edgesod.training.trainer import Trainer

QAT_IMAGES = 64


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and then faults every page back in on the next step."""
    if platform.libc_ver()[0] == "glibc":
        for trim_or_mmap_threshold in (-1, -3):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 2**31 - 1)


def _train_epoch(trainer: Trainer, batches: Batches, epoch: int) -> Row:
    recipe, rank = trainer.recipe, trainer.group.rank
    torch.manual_seed(int(np.random.default_rng([recipe.seed, epoch, rank]).integers(2**31)))
    trainer.begin_epoch()
    supply = batches.of_epoch(epoch)
    total = waited = 0.0
    began = idle_since = time.perf_counter()
    for step, (images, masks) in enumerate(supply if rank else track(supply, f"epoch {epoch + 1}", len(batches))):
        waited += time.perf_counter() - idle_since
        total += trainer.step(images, masks, epoch + step / len(batches))
        idle_since = time.perf_counter()
    return {
        "epoch": epoch + 1,
        "loss": total / len(batches),
        "rate": recipe.rate * rate_share(recipe, epoch),
        "seconds": round(idle_since - began, 2),
        "data_seconds": round(waited, 2),
    }


@torch.no_grad()
def _validate(trainer: Trainer, samples: list[Sample], preprocessing: Preprocessing) -> Row:
    trainer.kept.eval()
    scores = []
    for chunk in chunks(track(samples, "validating"), 4):
        images, masks = zip(*map(read_labelled, chunk), strict=True)
        batch = torch.from_numpy(input_batch(images, preprocessing, len(images)))
        logits = trainer.kept(batch.to(trainer.group.device, memory_format=torch.channels_last))
        for probability, mask in zip(logits.sigmoid().cpu().numpy(), masks, strict=True):
            scores.append(score_image(to_map(resize(probability[0], *mask.shape)), mask))
    summary = summarise(scores)
    return {name: summary[name] for name in ("s_measure", "mae", "max_f")}


def _run(
    folder: RunFolder, settings: Settings, dataset: Dataset, trainer: Trainer, history: list[Row], workers: int
) -> None:
    """Train to the recipe's last epoch, adding to `history`."""
    group, epochs = trainer.group, settings.recipe.epochs
    batches = Batches(Pairs(dataset.train, settings.preprocessing, settings.recipe), group, workers)

    def begin() -> None:
        for sample in dataset.validation:
            read_labelled(sample)
        folder.begin(settings, history, trainer)
        where = f"{group.size} × {group.device.type}" if group.size > 1 else group.device.type
        log.info(
            f"Training {settings.network} on {len(dataset.train)} images ({where}); {len(dataset.validation)} validate."
        )

    def finish_epoch() -> Row:
        row = trained | _validate(trainer, dataset.validation, settings.preprocessing)
        folder.record(settings, [*history, row], trainer, dataset.name)
        log.info(f"epoch {row['epoch']}/{epochs}: loss {row['loss']:.3f}, validation S {row['s_measure']:.4f}")
        return row

    _keep_freed_memory()
    group.lead(begin)
    for epoch in range(len(history), epochs):
        trained = _train_epoch(trainer, batches, epoch)
        history.append(group.lead(finish_epoch))


def _first_ranges(dataset: Dataset, preprocessing: Preprocessing) -> Iterator[torch.Tensor]:
    for chunk in chunks(dataset.train[:QAT_IMAGES], 4):
        yield torch.from_numpy(input_batch([sample.read()[0] for sample in chunk], preprocessing, len(chunk)))


def train(
    model: str | None = None,
    *,
    data: PathLike,
    out: PathLike,
    size: str | None = None,
    options: Mapping[str, object] | None = None,
    weights: PathLike | None = None,
    backbone_weights: PathLike | None = None,
    input_size: InputSize = None,
    bands: Sequence[int] | None = None,
    range: Sequence[float] | None = None,
    mean: Sequence[float] | None = None,
    std: Sequence[float] | None = None,
    output: int | str | None = None,
    probabilities: bool = False,
    recipe: PathLike | None = None,
    overrides: Mapping[str, Any] | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    seed: int | None = None,
    workers: int | None = None,
    qat: bool = False,
    resume: bool = False,
) -> dict[str, Any]:
    """Train from an ImageNet backbone, or fine-tune `weights` (a path, or "shipped"). docs/training.md has the rest.

    `out` gets the logs and best.safetensors, the epoch with the highest validation S-measure. With `resume`, the run
    in `out` continues under its own settings. Returns the kept epoch's row of the log.
    """
    named = {
        key: value
        for key, value in {"epochs": epochs, "batch": batch, "seed": seed, "qat": qat or None}.items()
        if value is not None
    }
    values = (read_values(recipe) if recipe else {}) | dict(overrides or {}) | named
    options = {**(options or {}), **custom_options(mean, std, output, probabilities)}
    require_between("--workers", workers or 0, 0, 256)
    if weights is not None and backbone_weights is not None:
        raise InputError("Pass either --weights or --backbone-weights, not both.")
    reading = Reading.of(bands, range)
    dataset = open_dataset(data, reading).tiled()
    if not dataset.validation:
        raise InputError(f"Training needs at least two training images, and {data} has {len(dataset.train)}.")
    images = describe_images(dataset) + ("" if reading == Reading() else f" by {reading}")

    with join_group() as group, RunFolder(Path(out)) as folder:
        if state := group.lead(lambda: folder.claim(resume)):
            settings, history = Settings.from_json(state[0]["settings"]), state[0]["history"]
            settings.network.check_named(model, folder.path)
            given = {"model": model, "size": size, "options": options, "input size": input_size and sides(input_size)}
            settings.check_unchanged(folder.path, given | {"images": images}, values)
            net = settings.network.build(settings.preprocessing.size)
        else:
            aware = str(values.get("qat")).lower() == "true"
            network, start = find_weights(model, size, weights or (SHIPPED if aware else None), options)
            chosen = make_recipe(usual_values(network.name, network.size, start is not None, aware) | values)
            torch.manual_seed(chosen.seed)
            # The first process's weights go to the others, so only it downloads.
            net, preprocessing = assemble(network, start, input_size, backbone_weights is None and group.rank == 0)
            if network.size == "paper" and chosen.crop[0] < max(preprocessing.size):
                raise InputError(f"{network} trains on whole images, and takes no crop.")
            if backbone_weights is not None:
                load_backbone(net, network, backbone_weights)
            settings, history = Settings(network, preprocessing, images, chosen), []
        if settings.recipe.qat:
            add_quantizers(net, _first_ranges(dataset, settings.preprocessing))
        trainer = Trainer(net, settings.recipe, group)
        if state:
            restore_state(state, trainer)
        if workers is None:  # a CPU has no core to spare, and a GPU must not wait
            cores = (os.cpu_count() or 1) // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
            workers = min(cores, 8) if group.device.type == "cuda" else 0
        _run(folder, settings, dataset, trainer, history, workers)
    best = kept_row(history, settings.recipe)
    return best | {"model": str(settings.network), "checkpoint": str(folder.path / BEST), "rank": group.rank}

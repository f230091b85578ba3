"""`edgesod train`. Each epoch is seeded by its number, so a resumed run continues as the whole one would have."""

import csv
import ctypes
import io
import math
import platform
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from edgesod.data.datasets import open_dataset
from edgesod.data.images import to_map
from edgesod.data.preprocess import Preprocessing, resize
from edgesod.errors import InputError
from edgesod.evaluate.metrics import score_image, summarise
from edgesod.files import PathLike, write_whole
from edgesod.models.checkpoint import Checkpoint, find_weights, weights_of
from edgesod.models.factory import InputSize, assemble, sides
from edgesod.models.registry import find_network
from edgesod.progress import log, track
from edgesod.training.pairs import Pairs
from edgesod.training.recipes import Recipe
from edgesod.training.settings import Settings, check_unchanged, describe_images, new_settings
from edgesod.training.state import read_state, restore_state, save_state

BEST, STATE, LOG = "best.safetensors", "state.safetensors", "log.csv"


def _keep_freed_memory() -> None:
    """glibc returns each large tensor to the kernel, and then faults every page back in on the next step."""
    if platform.libc_ver()[0] == "glibc":
        for trim_or_mmap_threshold in (-1, -3):
            ctypes.CDLL(None).mallopt(trim_or_mmap_threshold, 2**31 - 1)


def _optimizer(net: nn.Module, recipe: Recipe) -> torch.optim.Optimizer:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in net.named_parameters():
        rate = recipe.backbone_rate if name.startswith("backbone.") else recipe.rate
        groups.setdefault((rate, recipe.weight_decay if parameter.ndim > 1 else 0.0), []).append(parameter)
    return torch.optim.AdamW(
        [{"params": group, "peak": rate, "weight_decay": decay} for (rate, decay), group in groups.items()], fused=True
    )


def _place(arrays: Sequence[Any], net: nn.Module) -> torch.Tensor:
    return torch.from_numpy(np.stack(arrays)).to(next(net.parameters()).device, memory_format=torch.channels_last)


def _train_epoch(
    net: nn.Module,
    optimizer: torch.optim.Optimizer,
    samples: Pairs,
    preprocessing: Preprocessing,
    recipe: Recipe,
    epoch: int,
    seed: int,
) -> float:
    rng = np.random.default_rng([seed, epoch])
    torch.manual_seed(int(rng.integers(2**31)))
    batches = np.array_split(rng.permutation(len(samples)), math.ceil(len(samples) / recipe.batch))
    total = 0.0
    net.train()
    for step, batch in enumerate(track(batches, f"epoch {epoch + 1}/{recipe.epochs}")):
        for group in optimizer.param_groups:
            group["lr"] = group["peak"] * recipe.schedule(epoch + step / len(batches), recipe.epochs)
        images, masks = zip(*(recipe.augmentation(*samples[i], preprocessing, rng) for i in batch), strict=True)
        loss = recipe.loss(net(_place(images, net)), _place(masks, net))
        if not loss.isfinite():
            raise InputError(f"The loss became {loss.item()} in epoch {epoch + 1}. The last saved epoch is intact.")
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(net.parameters(), 5.0, foreach=True)
        optimizer.step()
        total += loss.item()
    return total / len(batches)


@torch.no_grad()
def _validate(net: nn.Module, samples: Pairs, preprocessing: Preprocessing) -> dict[str, float]:
    net.eval()
    scores = []
    for rgb, mask in map(samples.__getitem__, track(range(len(samples)), "validating")):
        probability = net(_place([preprocessing(rgb)], net)).sigmoid()[0, 0].cpu().numpy()
        scores.append(score_image(to_map(resize(probability, *mask.shape)), mask))
    summary = summarise(scores)
    return {name: summary[name] for name in ("s_measure", "mae", "max_f")}


def _write_log(path: Path, history: list[dict[str, Any]]) -> None:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(history[0]))
    writer.writeheader()
    writer.writerows(history)
    write_whole(path, text.getvalue().encode())


def train(
    model: str | None = None,
    *,
    data: PathLike,
    out: PathLike,
    size: str | None = None,
    weights: PathLike | None = None,
    epochs: int | None = None,
    batch: int | None = None,
    input_size: InputSize = None,
    seed: int | None = None,
    resume: bool = False,
) -> dict[str, Any]:
    """Train from an ImageNet backbone, or fine-tune `weights` (a path, or "shipped"), on a GPU if there is one.

    `out` gets log.csv and best.safetensors, the epoch with the highest validation S-measure. With `resume`, the run
    in `out` continues under its own settings. Returns the best epoch's row of the log.
    """
    out = Path(out)
    dataset = open_dataset(data)
    stored, arrays = read_state(out / STATE) if resume and (out / STATE).exists() else (None, {})
    if stored is None and any((out / name).exists() for name in (BEST, STATE, LOG)):
        raise InputError(f"{out} already holds a run. Continue it with --resume, or choose another --out.")
    if not dataset.validation:
        raise InputError(f"Training needs at least two training images, and {data} has {len(dataset.train)}.")

    given = {"model": model, "size": size, "epochs": epochs, "batch": batch, "seed": seed}
    given["images"] = describe_images(dataset)
    if stored:
        settings, preprocessing = Settings(**stored["settings"]), Preprocessing.from_json(stored["preprocessing"])
        check_unchanged(out, settings, preprocessing.size, given | {"input size": input_size and sides(input_size)})
        network = find_network(settings.model, settings.size)
        net = network.build(preprocessing.size)
    else:
        network, start = find_weights(model, size, weights)
        settings = new_settings(network.name, network.size, given | {"fine_tuning": start is not None})
        torch.manual_seed(settings.seed)
        net, preprocessing = assemble(network, start, input_size, pretrained_backbone=True)
    recipe = settings.recipe
    training, validation = Pairs(dataset.train), Pairs(dataset.validation)

    _keep_freed_memory()
    net.to("cuda" if torch.cuda.is_available() else "cpu", memory_format=torch.channels_last)  # type: ignore[call-overload]
    optimizer = _optimizer(net, recipe)
    history: list[dict[str, Any]] = stored["history"] if stored else []
    if stored:
        restore_state(arrays, net, optimizer)

    def save() -> None:
        header = {"settings": asdict(settings), "preprocessing": asdict(preprocessing), "history": history}
        save_state(out / STATE, header, net, optimizer)

    log.info(f"Training {network} on {len(dataset.train)} images; {len(dataset.validation)} choose the best epoch.")
    save()
    for epoch in range(len(history), recipe.epochs):
        began_at = time.perf_counter()
        loss = _train_epoch(net, optimizer, training, preprocessing, recipe, epoch, settings.seed)
        scores = _validate(net, validation, preprocessing)
        row = {"epoch": epoch + 1, "loss": loss, **scores, "seconds": round(time.perf_counter() - began_at, 1)}
        if all(row["s_measure"] > earlier["s_measure"] for earlier in history):
            notes = {"data": dataset.name, "settings": asdict(settings), "validation": row}
            Checkpoint(network, preprocessing, weights_of(net), notes).save(out / BEST)
        history.append(row)
        _write_log(out / LOG, history)
        save()
        log.info(f"epoch {epoch + 1}/{recipe.epochs}: loss {loss:.3f}, validation S {scores['s_measure']:.4f}")
    return max(history, key=lambda row: row["s_measure"]) | {"model": str(network), "checkpoint": str(out / BEST)}

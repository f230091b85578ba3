"""A recipe: every choice of a training run. Ours are in recipes.toml; a user's file and overrides go on top."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from edgesod.errors import InputError, require_known
from edgesod.files import PathLike
from edgesod.models.registry import MAX_SIDE

#: The share of the recipe's learning rates that trained weights get.
FINE_TUNING_RATE = 0.25
#: Every network takes sides that are multiples of this.
CROP_STEP = 32

Share = Annotated[float, Meta(ge=0, le=1)]
Amount = Annotated[float, Meta(ge=0, le=1000)]
Count = Annotated[int, Meta(ge=1, le=100_000)]
Factor = Annotated[float, Meta(ge=0, le=10)]
Side = Annotated[int, Meta(ge=64, le=MAX_SIDE, multiple_of=CROP_STEP)]
Zoom = Annotated[float, Meta(ge=0.1, le=10)]


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """docs/training.md explains each field."""

    epochs: Count
    batch: Annotated[int, Meta(ge=2, le=4096)]
    chunk: Annotated[int, Meta(ge=2, le=4096)] = 4096
    passes: Count = 1
    seed: Annotated[int, Meta(ge=0, le=2**32)] = 0
    mixed_precision: Literal["auto", "bf16", "fp16", "off"] = "auto"

    optimizer: Literal["muon", "adamw", "adam", "sgd"]
    rate: Amount
    backbone_rate: Amount
    weight_decay: Amount = 0.0
    schedule: Literal["cosine", "steps", "linear", "polynomial"]
    decay: Share = 0.1
    decay_epochs: Count = 30
    clip_norm: Amount = 0.0
    clip_value: Amount = 0.0
    frozen: Annotated[int, Meta(ge=0, le=5)] = 0
    frozen_statistics: bool = False
    qat: bool = False
    average: Annotated[float, Meta(ge=0, lt=1)] = 0.0
    keep: Literal["best", "last"] = "best"

    loss: Literal["bce_iou", "pc_weight", "pc_weight_plus_one", "structure", "class_balanced", "surrounding"]
    iou_weight: Amount = 0.0
    hard_share: Share = 0.0

    turns: bool = True
    rotate_share: Share = 0.0
    rotate_degrees: Annotated[float, Meta(ge=0, le=180)] = 90.0
    zoom: tuple[Zoom, Zoom] = (1.0, 1.0)
    crop: tuple[Side, Side] = (MAX_SIDE, MAX_SIDE)
    focus: Share = 0.0
    lighting: Share = 0.0
    tone: tuple[Factor, Factor] = (1.0, 1.0)
    saturation: tuple[Factor, Factor] = (1.0, 1.0)
    sharpness: tuple[Factor, Factor] = (1.0, 1.0)
    blur_share: Share = 0.0
    label_noise: Share = 0.0

    def __post_init__(self) -> None:
        for key in ("zoom", "crop", "tone", "saturation", "sharpness"):
            if (bounds := getattr(self, key))[0] > bounds[1]:
                raise ValueError(f"{key} must give its lower bound first")


TABLES: dict[str, dict[str, Any]] = msgspec.toml.decode(Path(__file__).with_suffix(".toml").read_bytes())


def make_recipe(values: Mapping[str, Any]) -> Recipe:
    """Values may be text, as they come from a command line; a pair is then written `low,high`."""
    for key in values:
        require_known("recipe key", key, Recipe.__struct_fields__)
    pairs = {
        key: v.strip("[] ").replace(" ", "").split(",") for key, v in values.items() if isinstance(v, str) and "," in v
    }
    try:
        return msgspec.convert({**values, **pairs}, Recipe, strict=False)
    except msgspec.ValidationError as error:
        raise InputError(f"The recipe is wrong: {str(error).replace('`$.', '`')}.") from error


def usual_values(model: str, size: str, fine_tuning: bool = False, qat: bool = False) -> dict[str, Any]:
    """A network without a table of its own takes what the edge sizes share."""
    table = TABLES.get(size, TABLES["edge"])
    values = {key: value for key, value in table.items() if not isinstance(value, dict)} | table.get(model, {})
    values |= {key: values[key] * FINE_TUNING_RATE for key in ("rate", "backbone_rate") if fine_tuning}
    return values | TABLES["qat"] if qat else values


def read_values(path: PathLike) -> dict[str, Any]:
    try:
        return msgspec.toml.decode(Path(path).read_text("utf-8-sig"))
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not a TOML file in UTF-8: {error}.") from error

"""The commands and their options. `edgesod` imports its functions on first use, which keeps --help quick."""

import sys
from collections.abc import Callable
from inspect import signature
from typing import Any

import click

import edgesod
from edgesod.cli import text
from edgesod.cli.plumbing import FAILED, OVER_BUDGET, Incomplete, InputSize, Numbers, pairs_option, prints
from edgesod.steps.options import METHODS, PRECISIONS, TARGETS, Options

model_option = click.option(
    "--model", metavar="NAME", help="A network from `edgesod models`, or package.module:factory."
)
size_option = click.option("--size", metavar="edge|paper", help="[default: the checkpoint's, else edge]")
variant_option = pairs_option("--option", "options", "A variant from `edgesod models`, such as backbone=pvtv2.")
input_size_option = click.option("--input-size", type=InputSize(), metavar="N|HxW", help="[default: the weights' own]")
threads_option = click.option("--threads", type=int, help="[default: one per core]")
bands_option = click.option(
    "--bands", type=Numbers(int), metavar="R,G,B", help="A scene's bands, counted from 1.  [default: as it tags them]"
)
range_option = click.option(
    "--range", type=Numbers(float), metavar="LOW,HIGH", help="The samples for black and white.  [default: per scene]"
)


def choice(values: tuple[str, ...]) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


def custom_options(command: Callable[..., Any]) -> Callable[..., Any]:
    for option in (
        click.option("--probabilities", is_flag=True, help="Your own network gives probabilities, not logits."),
        click.option("--output", metavar="N|KEY", help="Which of its outputs is the prediction.  [default: the first]"),
        click.option("--std", type=Numbers(float), metavar="R,G,B", help="Its deviation.  [default: ImageNet's]"),
        click.option("--mean", type=Numbers(float), metavar="R,G,B", help="Its mean, in 0..1.  [default: ImageNet's]"),
    ):
        command = option(command)
    return command


backend_option = click.option(
    "--backend", type=choice(("cpu", "tensorrt")), help="[default: tensorrt on a Jetson or with an engine, else cpu]"
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "show_default": True, "max_content_width": 110})
@click.version_option(edgesod.__version__, prog_name="edgesod")
def main() -> None:
    """Salient-object detection for aerial and satellite images, from PyTorch to the edge.

    Start with: edgesod export --model pcfnet --precision int8

    Exit codes: 0 done, 1 over the accuracy budget, 2 a mistake in the call or its input, 3 some of the work failed.
    """


@main.command()
@prints(text.models)
def models() -> Any:
    """List the networks, with their cost and accuracy."""
    return edgesod.list_models()


@main.command()
@model_option
@size_option
@variant_option
@click.option("--data", metavar="DIR", required=True, help="Images and masks.")
@click.option("--out", metavar="DIR", required=True, help="Gets best.safetensors and the logs.")
@click.option("--weights", metavar="FILE|shipped", help="Fine-tune these instead of an ImageNet backbone.")
@click.option("--backbone-weights", metavar="FILE|shipped", help="Start from this checkpoint's backbone alone.")
@input_size_option
@custom_options
@bands_option
@range_option
@click.option("--recipe", metavar="FILE", help="A TOML file of changes to the network's recipe.")
@pairs_option("--set", "overrides", "Change one key of the recipe, such as rate=1e-3.")
@click.option("--epochs", type=int, help="[default: the recipe's]")
@click.option("--batch", type=int, help="Images per step, over all processes.  [default: the recipe's]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--workers", type=int, help="Processes that prepare images.  [default: up to 8 for a GPU, else 0]")
@click.option("--qat", is_flag=True, help="Fine-tune --weights, or the shipped ones, under INT8 rounding.")
@click.option("--resume", is_flag=True, help="Continue the run in --out.")
@prints(text.training)
def train(**arguments: Any) -> Any:
    """Train or fine-tune a network. For several GPUs: torchrun --nproc-per-node N -m edgesod train ..."""
    result = edgesod.train(**arguments)
    if result["rank"]:  # the first process speaks for all
        sys.exit(0)
    return result


@main.command()
@model_option
@click.option("--precision", type=choice(PRECISIONS), default=Options.precision)
@size_option
@variant_option
@click.option("--weights", metavar="FILE", help="A checkpoint, ours or the authors'.  [default: the shipped weights]")
@click.option("--untrained", is_flag=True, help="Use random weights, for timing only.")
@click.option("--data", metavar="DIR", help="Imagery to calibrate and validate on; masks are optional.")
@bands_option
@range_option
@click.option("--calibration", metavar="FILE", help="Reuse an earlier bundle's calibration.safetensors.")
@click.option("--target", type=choice(TARGETS), help="[default: both]")
@click.option("--batch", default=Options.batch, help="Images per run of the graph.")
@input_size_option
@custom_options
@click.option("--max-drop", default=Options.max_drop, help="The budget, in S-measure.")
@click.option("--method", type=choice(METHODS), default=Options.method, help="How INT8 ranges are chosen.")
@click.option("--calibration-images", default=Options.calibration_images, help="The most images to calibrate on.")
@click.option("--out", metavar="DIR", help="[default: exports/<model>-<size>-<precision>]")
@click.option("--dry-run", is_flag=True, help="Only compile, and list how each special operator is lowered.")
@prints(lambda result: text.dry_run(result) if "operators" in result else text.export(result))
def export(dry_run: bool, **arguments: Any) -> Any:
    """Compile, quantize and validate a network into a bundle."""
    if dry_run:
        return edgesod.dry_run(**{key: arguments[key] for key in signature(edgesod.dry_run).parameters})
    try:
        bundle = edgesod.export(**arguments)
    except edgesod.OverBudgetError as error:
        raise Incomplete({"bundle": None, **error.manifest}, str(error), OVER_BUDGET) from error
    return {"bundle": str(bundle.path), **bundle.manifest}


@main.command()
@click.argument("bundle")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="Gets <stem>.png for each image, <stem>.tif for a scene.")
@click.option("--write", default="map", metavar="KIND,...", help="Any of map, mask, overlay and objects (GeoJSON).")
@click.option("--threshold", default=0.5, help="The probability from which a pixel is part of an object.")
@click.option("--tile", type=int, help="A tile's side in pixels; 0 for one pass.  [default: 512 for large images]")
@click.option("--overlap", default=0.25, help="The share of a tile that its neighbour covers too.")
@bands_option
@range_option
@click.option("--live", is_flag=True, help="Play a video file like a camera, dropping frames to keep up.")
@click.option("--frames", type=int, help="Stop after this many frames of a video or camera.")
@threads_option
@backend_option
@prints(text.prediction)
def predict(**arguments: Any) -> Any:
    """Find salient objects in images, GeoTIFF scenes, videos, folders of them, or a camera (camera:0, rtsp://...)."""
    result = edgesod.predict_files(**arguments)
    if result["failed"]:
        raise Incomplete(result, "\n".join(result["failed"]), FAILED)
    return result


@main.command("eval")
@click.argument("bundle", required=False)
@click.option("--data", metavar="DIR", help="Images and masks to run BUNDLE on.")
@click.option("--split", type=choice(("train", "validation", "test")), help="[default: test, else everything]")
@bands_option
@range_option
@click.option("--maps", metavar="DIR", help="Saved maps to score, in place of a bundle.")
@click.option("--masks", metavar="DIR", help="The masks for --maps.")
@click.option("--curves", is_flag=True, help="Add precision, recall, F and E at each threshold.")
@click.option("--groups", is_flag=True, help="Add tables by object size and count, and by attribute folder.")
@threads_option
@backend_option
@prints(text.metrics)
def evaluate(maps: str | None, masks: str | None, curves: bool, groups: bool, **run: Any) -> Any:
    """Score a bundle, or anyone's saved maps."""
    if run["bundle"] and run["data"] and not (maps or masks):
        return edgesod.evaluate_bundle(curves=curves, groups=groups, **run)
    if maps and masks and not any(run.values()):
        return edgesod.evaluate_maps(maps, masks, curves, groups)
    raise click.UsageError("Pass either BUNDLE --data DIR, or --maps DIR --masks DIR.")


@main.command()
@click.argument("bundle")
@click.option("--seconds", default=3.0, help="How long to measure.")
@threads_option
@backend_option
@click.option("--baseline", type=choice(("torch-tensorrt",)), help="Also time the same network there.")
@click.option("--weights", metavar="FILE", help="The bundle's weights, for --baseline.  [default: the shipped ones]")
@prints(text.bench)
def bench(**arguments: Any) -> Any:
    """Measure a bundle's latency, memory and energy on this machine."""
    return edgesod.bench(**arguments)


@main.command()
@click.argument("bundle")
@click.option("--ops", type=choice(("plugins", "native")), help="Try only this graph.  [default: both]")
@click.option(
    "--backend",
    type=choice(("tensorrt", "cpu")),
    default="tensorrt",
    help="cpu compiles machine code for this CPU.",
)
@prints(text.build)
def build(**arguments: Any) -> Any:
    """On the device: build the plugins and a TensorRT engine, and check its maps."""
    return edgesod.build(**arguments)


@main.command()
@click.argument("sources", metavar="BUNDLE...", nargs=-1, required=True)
@click.option("--out", metavar="FILE.html", required=True, help="A CSV and a JSON file go beside it.")
@click.option("--max-latency", type=float, metavar="MS", help="Name the most accurate bundle within this median time.")
@click.option("--data", metavar="DIR", help="Score the bundles on it now, and show the images that drift the most.")
@click.option("--weights", metavar="FILE", multiple=True, help="A bundle's float weights, if they are not shipped.")
@prints(text.report)
def report(**arguments: Any) -> Any:
    """Plot accuracy against latency. A device's copy of a bundle, or its bench.json, merges in."""
    return edgesod.write_report(**arguments)


@main.command()
@prints(text.doctor)
def doctor() -> Any:
    """Say what this machine can do, and how to fix what it cannot."""
    return edgesod.doctor()

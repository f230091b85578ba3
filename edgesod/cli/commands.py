"""The commands and their options. `edgesod` imports its functions on first use, which keeps --help quick."""

import sys
from typing import Any

import click

import edgesod
from edgesod.cli import text
from edgesod.cli.plumbing import FAILED, OVER_BUDGET, Incomplete, InputSize, pairs_option, prints
from edgesod.steps.options import METHODS, PRECISIONS, TARGETS, Options

model_option = click.option("--model", metavar="NAME", help="A network from `edgesod models`.")
size_option = click.option("--size", metavar="edge|paper", help="[default: the checkpoint's, else edge]")
variant_option = pairs_option("--option", "options", "A variant from `edgesod models`, such as backbone=pvtv2.")
input_size_option = click.option("--input-size", type=InputSize(), metavar="N|HxW", help="[default: the weights' own]")
threads_option = click.option("--threads", type=int, help="[default: one per core]")


def choice(values: tuple[str, ...]) -> click.Choice[str]:
    return click.Choice(values, case_sensitive=False)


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
@click.option("--backbone-weights", metavar="FILE", help="The authors' pretrained encoder, for a paper size.")
@input_size_option
@click.option("--recipe", metavar="FILE", help="A TOML file of changes to the network's recipe.")
@pairs_option("--set", "overrides", "Change one key of the recipe, such as rate=1e-3.")
@click.option("--epochs", type=int, help="[default: the recipe's]")
@click.option("--batch", type=int, help="Images per step, over all processes.  [default: the recipe's]")
@click.option("--seed", type=int, help="[default: 0]")
@click.option("--workers", type=int, help="Processes that prepare images.  [default: up to 8 for a GPU, else 0]")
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
@click.option("--calibration", metavar="FILE", help="Reuse an earlier bundle's calibration.safetensors.")
@click.option("--target", type=choice(TARGETS), help="[default: both]")
@click.option("--batch", default=Options.batch, help="Images per run of the graph.")
@input_size_option
@click.option("--max-drop", default=Options.max_drop, help="The budget, in S-measure.")
@click.option("--method", type=choice(METHODS), default=Options.method, help="How INT8 ranges are chosen.")
@click.option("--calibration-images", default=Options.calibration_images, help="The most images to calibrate on.")
@click.option("--out", metavar="DIR", help="[default: exports/<model>-<size>-<precision>]")
@prints(text.export)
def export(**arguments: Any) -> Any:
    """Compile, quantize and validate a network into a bundle."""
    try:
        bundle = edgesod.export(**arguments)
    except edgesod.OverBudgetError as error:
        raise Incomplete({"bundle": None, **error.manifest}, str(error), OVER_BUDGET) from error
    return {"bundle": str(bundle.path), **bundle.manifest}


@main.command()
@click.argument("bundle")
@click.argument("inputs", metavar="INPUT...", nargs=-1, required=True)
@click.option("--out", metavar="DIR", required=True, help="Gets <stem>.png for each image.")
@threads_option
@backend_option
@prints(text.prediction)
def predict(**arguments: Any) -> Any:
    """Write a probability map for each image or folder of images."""
    result = edgesod.predict_files(**arguments)
    if result["failed"]:
        raise Incomplete(result, "\n".join(result["failed"]), FAILED)
    return result


@main.command("eval")
@click.argument("bundle", required=False)
@click.option("--data", metavar="DIR", help="Images and masks to run BUNDLE on.")
@click.option("--split", type=choice(("train", "validation", "test")), help="[default: test, else everything]")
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
@prints(text.build)
def build(**arguments: Any) -> Any:
    """On the device: build the plugins and a TensorRT engine, and check its maps."""
    return edgesod.build(**arguments)


@main.command()
@prints(text.doctor)
def doctor() -> Any:
    """Say what this machine can do, and how to fix what it cannot."""
    return edgesod.doctor()

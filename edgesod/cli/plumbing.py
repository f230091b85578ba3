"""What all commands share: --json, progress on standard error, and the exit codes."""

import functools
import json
import logging
import sys
import traceback
from collections.abc import Callable
from typing import Any, NoReturn

import click

from edgesod.errors import DeviceError, InputError

OVER_BUDGET, BAD_INPUT, FAILED = 1, 2, 3

Show = Callable[[Any], str]


class Incomplete(Exception):  # noqa: N818
    """A result to print, though the command must not exit with 0."""

    def __init__(self, result: Any, message: str, code: int) -> None:
        super().__init__(message)
        self.result, self.code = result, code


def _exit(message: object, code: int) -> NoReturn:
    click.echo(message, err=True)
    sys.exit(code)


def prints(show: Show) -> Callable[[Callable[..., Any]], Callable[..., None]]:
    """Print what the command returns, through `show` or as JSON."""

    def decorate(command: Callable[..., Any]) -> Callable[..., None]:
        @click.option("--json", "as_json", is_flag=True, help="Print one JSON value.")
        @functools.wraps(command)
        def run(as_json: bool, **arguments: Any) -> None:
            log = logging.getLogger("edgesod")
            log.handlers, log.propagate = [logging.StreamHandler()], False
            log.setLevel(logging.INFO)
            render = functools.partial(json.dumps, indent=1) if as_json else show
            try:
                click.echo(render(command(**arguments)))
            except Incomplete as outcome:
                click.echo(render(outcome.result))
                _exit(outcome, outcome.code)
            except (InputError, OSError) as error:
                _exit(f"Error: {error}", BAD_INPUT)
            except DeviceError as error:
                _exit(f"Error: {error}", FAILED)
            except KeyboardInterrupt:
                _exit("Interrupted.", 130)
            except click.ClickException:
                raise
            except Exception:  # Python's own exit code, 1, would read as a verdict
                _exit(traceback.format_exc(), FAILED)

        return run

    return decorate


def pairs_option(flag: str, name: str, help_text: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An option that may be repeated, and gives a dictionary."""

    def parse(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, str]:
        if wrong := [value for value in values if "=" not in value]:
            raise click.BadParameter(f"{wrong[0]!r} is not KEY=VALUE.")
        return dict(value.split("=", 1) for value in values)

    return click.option(flag, name, multiple=True, metavar="KEY=VALUE", callback=parse, help=help_text)


class Numbers(click.ParamType[tuple[float, ...]]):
    name = "N,N"

    def __init__(self, kind: type[float]) -> None:
        self.kind = kind

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[float, ...]:
        try:
            return tuple(map(self.kind, value.split(",")))
        except ValueError:
            self.fail(f"{value!r} is not a list of numbers with commas between them.", param, ctx)


class InputSize(click.ParamType[tuple[int, int]]):
    name = "N|HxW"

    def convert(self, value: str, param: click.Parameter | None, ctx: click.Context | None) -> tuple[int, int]:
        sides = value.lower().split("x")
        if len(sides) > 2 or not all(side.isdecimal() for side in sides):
            self.fail(f"{value!r} is not a size such as 224 or 192x320.", param, ctx)
        return int(sides[0]), int(sides[-1])

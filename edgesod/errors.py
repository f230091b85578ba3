"""Failures that get one message. Anything else is a bug and keeps its traceback."""

from collections.abc import Collection, Sequence


class InputError(ValueError):
    """A mistake in a call or its input. The message says what was found and what to do."""


class DeviceError(RuntimeError):
    """The GPU, TensorRT or the plugins' build failed, through no mistake in the call."""


def require_known(kind: str, name: str, known: Collection[str]) -> None:
    if name not in known:
        raise InputError(f"Unknown {kind} {name!r}. Known: {', '.join(known)}.")


def require_between(what: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InputError(f"{what} must be between {low} and {high}, not {value}.")


def some(names: Sequence[str]) -> str:
    """The first few, for a message."""
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")

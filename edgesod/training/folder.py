"""A run's folder. It belongs to one run, and to one process at a time."""

import csv
import io
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import filelock
import msgspec
from tensorboardX import SummaryWriter

from edgesod.errors import InputError
from edgesod.files import write_whole
from edgesod.models.checkpoint import Checkpoint, weights_of
from edgesod.training.qat import separate
from edgesod.training.recipes import Recipe
from edgesod.training.settings import Settings
from edgesod.training.state import State, read_state, save_state
from edgesod.training.trainer import Trainer

BEST, STATE, LOG, RECIPE, BOARD = "best.safetensors", "state.safetensors", "log.csv", "recipe.toml", "tensorboard"

Row = dict[str, Any]


def kept_row(history: list[Row], recipe: Recipe) -> Row:
    """The epoch whose weights are the run's result."""
    return history[-1] if recipe.keep == "last" else max(history, key=lambda row: row["s_measure"])


class RunFolder(ExitStack):
    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._board: SummaryWriter | None = None

    def claim(self, resume: bool) -> State | None:
        """Lock the folder. Returns the state to continue from, if there is one."""
        try:
            self.enter_context(filelock.FileLock(self.path / ".lock", timeout=0))
        except filelock.Timeout as error:
            raise InputError(
                f"Another process is training in {self.path}. Stop it, or choose another --out."
            ) from error
        if resume and (self.path / STATE).exists():
            return read_state(self.path / STATE)
        if present := [name for name in (STATE, BEST, LOG, BOARD) if (self.path / name).exists()]:
            advice = "Continue it with --resume, or choose" if STATE in present else "Choose"
            raise InputError(f"{self.path} already holds a run's {present[0]}. {advice} another --out.")
        return None

    def begin(self, settings: Settings, history: list[Row], trainer: Trainer) -> None:
        self._save(settings, history, trainer)
        if not (self.path / RECIPE).exists():  # it may be the user's own
            write_whole(self.path / RECIPE, msgspec.toml.encode(settings.recipe))
        # An absolute path, which the writer cannot take for a URL. It forgets epochs that a kill undid.
        board = SummaryWriter(str(self.path.absolute() / BOARD), purge_step=len(history) + 1)
        self._board = self.enter_context(board)

    def record(self, settings: Settings, history: list[Row], trainer: Trainer, data: str) -> None:
        """Write down the last epoch of `history`. The state goes last: until then, a resume repeats the epoch."""
        assert self._board is not None
        if kept_row(history, settings.recipe) is (row := history[-1]):
            notes = {"data": data, "recipe": settings.to_json()["recipe"], "validation": row}
            tensors, ranges = separate(weights_of(trainer.kept))
            Checkpoint(settings.network, settings.preprocessing, tensors, notes, ranges).save(self.path / BEST)
        writer = csv.DictWriter(text := io.StringIO(), list(row))
        writer.writeheader()
        writer.writerows(history)
        write_whole(self.path / LOG, text.getvalue().encode())
        for key in row.keys() - {"epoch"}:
            self._board.add_scalar(key, row[key], row["epoch"])
        self._board.flush()
        self._save(settings, history, trainer)

    def _save(self, settings: Settings, history: list[Row], trainer: Trainer) -> None:
        save_state(self.path / STATE, {"settings": settings.to_json(), "history": history}, trainer)

"""Arrange a graph's work so that two threads each have their own.

Threads that share a small node spend as long on meeting, and on fetching each other's results, as they save. A light
network has hundreds of small nodes. Two threads that each run a part of their own meet only at its end.

The tasks are put in an order, which dynamic programming cuts into steps of three kinds:

    shared      one part, on all threads
    branches    tasks that fall into unconnected pieces, as two parts
    halves      each half of the batch as a part
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

#: Microseconds to start another part; and also to wake a thread and wait for it.
PER_PART, PER_FORK = 200.0, 300.0
#: The most tasks in a step of branches, which bounds the search.
MAX_BRANCHING = 400
#: A schedule must save this share of the time, and may lose this share on another CPU.
MIN_SAVING, MAX_LOSS = 0.05, 0.05

Kind = Literal["shared", "branches", "halves"]


@dataclass(frozen=True)
class Task:
    #: The places of the tasks whose results it reads. They come before it.
    needs: tuple[int, ...]
    #: Its time on one thread, and on two.
    alone: float
    shared: float
    #: Its time for half of the batch on one thread; None if it cannot be halved.
    half: float | None = None


class Step(NamedTuple):
    kind: Kind
    #: The places of its tasks. Branches have two lists, the longer first.
    parts: list[list[int]]


def _orders(tasks: Sequence[Task]) -> Iterator[list[int]]:
    """Each task as late as it can be, and halfway between that and as early as it can be."""
    earliest, left = [0.0] * len(tasks), [task.alone for task in tasks]
    for place, task in enumerate(tasks):
        earliest[place] = max((earliest[need] + tasks[need].alone for need in task.needs), default=0.0)
    for place in reversed(range(len(tasks))):
        for need in tasks[place].needs:
            left[need] = max(left[need], left[place] + tasks[need].alone)
    for share in (0.5, 1.0):
        times = [(1 - share) * early - share * late for early, late in zip(earliest, left, strict=True)]
        yield sorted(range(len(tasks)), key=times.__getitem__)


class _Pieces:
    """The connected pieces of a growing run of tasks."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks, self._later, self.times = tasks, dict[int, int](), dict[int, float]()

    def last(self, place: int) -> int:
        last = place
        while self._later[last] != last:
            last = self._later[last]
        self._later[place] = last
        return last

    def add(self, place: int) -> None:
        self._later[place], self.times[place] = place, self._tasks[place].alone
        for need in self._tasks[place].needs:
            if need in self._later and (last := self.last(need)) != place:
                self._later[last] = place
                self.times[place] += self.times.pop(last)

    def share_out(self) -> list[tuple[float, list[int]]]:
        """Two parts of like time, the longer first, each with the last tasks of its pieces."""
        times, parts = [0.0, 0.0], [list[int](), list[int]()]
        for last in sorted(self.times, key=self.times.__getitem__, reverse=True):
            parts[side := times[1] < times[0]].append(last)
            times[side] += self.times[last]
        return sorted(zip(times, parts, strict=True), reverse=True)


def _in_branches(tasks: Sequence[Task], run: Sequence[int]) -> Iterator[tuple[int, float]]:
    """The length and time of each beginning of `run` that has branches."""
    pieces = _Pieces(tasks)
    for count, place in enumerate(run, 1):
        pieces.add(place)
        if len(pieces.times) > 1:
            yield count, pieces.share_out()[0][0] + PER_FORK


def _in_halves(tasks: Sequence[Task], run: Sequence[int]) -> Iterator[tuple[int, float]]:
    """The length and time of each ending of `run` that can be halved."""
    time = PER_FORK
    for count, place in enumerate(reversed(run), 1):
        if (half := tasks[place].half) is None:
            return
        yield count, (time := time + half)


def _step(tasks: Sequence[Task], run: list[int], kind: Kind) -> Step:
    if kind != "branches":
        return Step(kind, [run])
    pieces = _Pieces(tasks)
    for place in run:
        pieces.add(place)
    return Step(kind, [[place for place in run if pieces.last(place) in ends] for _, ends in pieces.share_out()])


def _cut(tasks: Sequence[Task], order: list[int]) -> tuple[float, list[Step]]:
    # For each beginning of the order: its least time, and the start and kind of its last step.
    best: list[tuple[float, int, Kind]] = [(float("inf") if end else 0.0, 0, "shared") for end in range(len(order) + 1)]
    going_on = float("inf"), 0  # the same, if that step is a shared one
    for start, place in enumerate(order):
        time, began = min(going_on, (best[start][0] + PER_PART, start))
        going_on = time + tasks[place].shared, began
        best[start + 1] = min(best[start + 1], (*going_on, "shared"))
        for count, time in _in_branches(tasks, order[start : start + MAX_BRANCHING]):
            best[start + count] = min(best[start + count], (best[start][0] + time, start, "branches"))
        for count, time in _in_halves(tasks, order[: start + 1]):
            best[start + 1] = min(best[start + 1], (best[start + 1 - count][0] + time, start + 1 - count, "halves"))
    steps, end = list[Step](), len(order)
    while end:
        _, start, kind = best[end]
        steps.insert(0, _step(tasks, order[start:end], kind))
        end = start
    return best[-1][0], steps


def _loses(tasks: Sequence[Task], steps: Sequence[Step]) -> bool:
    """Branches that balance on one CPU can leave a thread idle on another, if one is integer and the other float."""
    forks = [step.parts for step in steps if step.kind == "branches"]
    apart = sum(max(sum(tasks[place].alone for place in part) for part in parts) for parts in forks)
    together = sum(tasks[place].shared for parts in forks for part in parts for place in part)
    return apart - together > MAX_LOSS * sum(task.shared for task in tasks)


def schedule(tasks: Sequence[Task], *elsewhere: Sequence[Task]) -> list[Step]:
    """The quickest steps that were found, or none if the graph is best run whole.

    `elsewhere` are the same tasks with their times on other CPUs.
    """
    goal = (1 - MIN_SAVING) * sum(task.shared for task in tasks)
    if sum(task.alone for task in tasks) / 2 + PER_FORK > goal:
        return []
    time, steps = min(_cut(tasks, order) for order in _orders(tasks))
    return steps if time < goal and not any(_loses(other, steps) for other in elsewhere) else []

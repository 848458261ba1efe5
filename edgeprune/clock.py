"""The clock that a build reads, and deadlines whose effect can be recorded and replayed."""

import copy
import itertools
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from edgeprune import progress


def now() -> float:
    return time.monotonic()


class Stopwatch:
    """Measures a run and its steps. `paused` gives the seconds so far that count towards neither."""

    def __init__(self) -> None:
        self.paused: Callable[[], float] = lambda: 0
        self.seconds: dict[str, float] = defaultdict(float)
        self._started = now()

    @property
    def elapsed(self) -> float:
        return now() - self._started - self.paused()

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        """Time a step, less any steps inside it."""
        started = self.elapsed - sum(self.seconds.values())
        with progress.bar(name.capitalize()):
            yield
        self.seconds[name] += self.elapsed - sum(self.seconds.values()) - started


class Deadline:
    """A time limit that numbers its checks, and lists in `expired_checks` those that found it passed.

    Given that list as `replay`, it gives the same answers whatever the time, so the same work is done.
    """

    def __init__(self, seconds: float = math.inf, replay: Sequence[int] | None = None) -> None:
        self.expired_checks: list[int] = []
        self._replay, self._checks = replay, itertools.count()
        self._started = now()
        self._end = self._started + seconds

    def passed(self) -> bool:
        check = next(self._checks)
        if expired := now() > self._end if self._replay is None else check in self._replay:
            self.expired_checks.append(check)
        return expired

    def part(self, fraction: float) -> "Deadline":
        """Return a deadline for that fraction of the time left. It shares this one's record."""
        part = copy.copy(self)
        part._end = now() + (self._end - now()) * fraction
        return part

    def reserve_elapsed(self) -> None:
        """Move the deadline forward by the time spent so far, which one more step of that size would take."""
        self._end -= now() - self._started

    @contextmanager
    def paused(self) -> Iterator[None]:
        started = now()
        yield
        self._end += now() - started

"""Where the time went."""

import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager

from edgeprune import progress


class Clock:
    def __init__(self) -> None:
        self.started = time.monotonic()
        self.seconds: dict[str, float] = defaultdict(float)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.started

    @contextmanager
    def step(self, name: str) -> Iterator[None]:
        started = time.monotonic()
        with progress.bar(name.capitalize()):
            yield
        self.seconds[name] += time.monotonic() - started

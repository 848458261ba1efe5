from functools import partial

import pytest

import edgeprune
from edgeprune import clock
from edgeprune.pipeline import pruning
from edgeprune.training.optimizer import Soap


@pytest.fixture
def search_rounds():
    """The most rounds in a search for an accuracy goal. A test of the whole search parametrizes this with None."""
    return 2


@pytest.fixture
def build(trained, stripes_file, tmp_path, monkeypatch, agent_double, search_rounds):
    if search_rounds:
        monkeypatch.setattr(pruning, "AccuracyGoal", partial(pruning.AccuracyGoal, max_rounds=search_rounds))
    monkeypatch.setenv("EDGEPRUNE_CACHE", str(tmp_path / "cache"))
    defaults = {"model": trained, "data": stripes_file, "target": "cpu", "ratio": 0.5, "epochs": 0}
    return lambda **options: edgeprune.build({}, **{**defaults, "out": tmp_path / "out", **options})


class FakeClock:
    """Time passes only in the calls that are charged for, and by a millisecond each time that it is read."""

    def __init__(self, monkeypatch):
        self.seconds, self.calls, self._monkeypatch = 0.0, {}, monkeypatch
        monkeypatch.setattr(clock, "now", self._now)
        self.step_seconds = 1.0
        self.charge(Soap, "step", lambda *_: self.step_seconds)

    def charge(self, owner, name, seconds):
        function, self.calls[name] = getattr(owner, name), 0

        def charged(*args, **kwargs):
            self.seconds += seconds(*args) if callable(seconds) else seconds
            self.calls[name] += 1
            return function(*args, **kwargs)

        self._monkeypatch.setattr(owner, name, charged)

    def _now(self):
        self.seconds += 0.001
        return self.seconds


@pytest.fixture
def fake_clock(monkeypatch, on_the_cpu):
    return FakeClock(monkeypatch)

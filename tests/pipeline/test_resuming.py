import errno
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import edgeprune
from edgeprune import cache, graph
from edgeprune.cache import Entry, Shelf
from edgeprune.pipeline import pruning
from edgeprune.records import read_report
from edgeprune.recover import optimizer, training
from tests.nets import stripes

# Each build is forked from one process that has its imports done, and is killed on some call of one function.
KILLED_BUILDS = """
import collections, json, os, signal, sys
import edgeprune
from edgeprune import graph, harness, models, quantize, tasks
from edgeprune.pipeline import budget, building, folder
from edgeprune.recover.optimizer import Soap
from edgeprune.recover import training
from edgeprune.search.coach import Coach
from tests.nets import trained_classifier

budget.MEASURING_SECONDS, training.CHECKPOINT_SECONDS = 0.1, 0
options = dict(model=trained_classifier(), data=sys.argv[1], out=sys.argv[2], target="cpu", ratio=0.5, rounds=2, epochs=8)
models.prepare(options["model"], options["data"])
PLACES = {
    "export": (graph, "simplify"), "score": (tasks, "evaluate"), "quantize": (quantize, "compress"),
    "survey": (Coach, "survey"), "step": (Soap, "step"), "measure": (harness, "measure"),
    "write": (building, "write_preprocess"), "publish": (folder, "_write_manifest"),
}

def watched(name, function, fatal, calls):
    def call(*args, **kwargs):
        calls[name] += 1
        if [name, calls[name]] == fatal:
            print(json.dumps(calls), flush=True)
            os.kill(os.getpid(), signal.SIGKILL)
        return function(*args, **kwargs)
    return call

for fatal in json.loads(sys.argv[3]):
    if not (child := os.fork()):
        calls = collections.Counter()
        for name, (owner, key) in PLACES.items():
            setattr(owner, key, watched(name, getattr(owner, key), fatal, calls))
        building.pruning.Coach.rate = property(lambda self: 0.004, lambda self, rate: None)
        edgeprune.build({}, **options)
        print(json.dumps(calls), flush=True)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == (signal.SIGKILL if fatal else 0), fatal
    assert os.path.exists(sys.argv[2] + "/report.json") == (not fatal)
"""


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_build_killed_in_every_stage_carries_on_to_a_valid_result(stripes_file, tmp_path):
    kills = [
        ("export", 1),
        ("score", 2),
        ("quantize", 1),
        ("survey", 1),
        ("step", 60),
        ("survey", 1),
        ("step", 30),
    ]
    kills += [("export", 1), ("quantize", 1), ("measure", 1), ("write", 1), ("publish", 1), None]
    ended = subprocess.run(
        [sys.executable, "-c", KILLED_BUILDS, stripes_file, tmp_path / "out", json.dumps(kills)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "EDGEPRUNE_CACHE": str(tmp_path / "cache"), "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    runs = list(map(json.loads, ended.stdout.splitlines()))

    def calls(name):
        return sum(run.get(name, 0) for run in runs)

    # Each was done twice, for the dense model and the pruned one, and begun once more for each kill.
    assert (calls("export"), calls("quantize"), calls("survey"), calls("measure")) == (4, 4, 4, 2)
    assert runs[5]["step"] < 88 and runs[-1].keys() == {"write", "publish"}
    report, (x, y) = read_report(tmp_path / "out"), stripes(200, seed=5)
    assert [layer.width_after for layer in report.layers] == [16, 16, 16, 32, 4] and len(report.trials) == 2
    assert (graph.Runner(graph.load(report.folder / "model.onnx"))([x])[0].argmax(1) == y).mean() > 0.95


def interrupted_at(monkeypatch, count, error=KeyboardInterrupt):
    """Gives the list that counts the optimizer's steps."""
    steps, step = [], optimizer.Soap.step

    def counted(self):
        steps.append(1)
        if len(steps) == count:
            raise error
        step(self)

    monkeypatch.setattr(training, "CHECKPOINT_SECONDS", 0)
    monkeypatch.setattr(optimizer.Soap, "step", counted)
    return steps


@pytest.mark.parametrize("goal, rounds", [({}, 4), ({"speedup": 1.1}, 2), ({"sparsity": 0.5}, 1)], ids=str)
def test_ctrl_c_in_training_loses_neither_the_goal_nor_the_zeros(build, monkeypatch, goal, rounds):
    monkeypatch.setattr(pruning.Coach, "rate", property(lambda _: 0.01, lambda *_: None), raising=False)
    steps = interrupted_at(monkeypatch, 100)
    with pytest.raises(KeyboardInterrupt):
        build(**goal, ratio=None, epochs=6, target="jetson")
    report = build(**goal, ratio=None, epochs=6, target="jetson")
    assert 6 * 22 <= len(steps) < 6 * 22 + 80 and len(report.trials) == rounds
    assert report.trials[0].macs < report.baseline.macs or round(report.layers[2].sparsity, 2) == 0.5


def test_train_carries_on(trained, stripes_file, tmp_path, monkeypatch):
    monkeypatch.setattr("edgeprune.pipeline.baseline.best_rate", lambda *_: 0.01)
    steps, options = (
        interrupted_at(monkeypatch, 90),
        {"model": trained, "data": stripes_file, "out": tmp_path},
    )
    with pytest.raises(KeyboardInterrupt):
        edgeprune.train(**options, epochs=4)
    assert edgeprune.train(**options, epochs=4).value > 90 and 100 <= len(steps) < 185


def test_a_full_disk_leaves_the_last_result_and_the_next_run_finishes(build, tmp_path, monkeypatch):
    first = (build(target="jetson").folder / "model.onnx").read_bytes()

    def full(path, data):
        with path.open("wb") as file:
            file.write(data[:100])
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(Path, "write_bytes", full)
        build(target="jetson", seed=1)
    assert (tmp_path / "out" / "model.onnx").read_bytes() == first
    assert (build(target="jetson", seed=1).folder / "model.onnx").read_bytes() != first


def test_a_second_target_reuses_the_pruning_and_a_changed_model_reuses_nothing(build, trained, monkeypatch):
    build(target="jetson-orin-nano")
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "prune", None)
        patch.setattr(graph, "export", None)
        assert "prune and fine-tune" in " ".join(build(target="jetson-agx-orin").notes)
    changed = type(trained)(*trained, type(trained)())
    changed.register_forward_hook(lambda module, inputs, output: output * 2)
    assert "earlier run" not in " ".join(build(model=changed, target="jetson-agx-orin").notes)


def test_a_damaged_entry_is_a_miss_and_old_ones_make_room(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPRUNE_CACHE", str(tmp_path))
    monkeypatch.setattr(cache, "MAX_BYTES", 2500)
    shelf = Shelf("key")
    for age, name in enumerate("ab"):
        shelf.put(name, Entry([name], b"x" * 1000))
        os.utime(shelf._path(name), (age, age))
    assert shelf.get("a") == Entry(["a"], b"x" * 1000) and shelf.within(1).get("a") is None
    shelf.put("c", Entry(None, b"x" * 1000))
    assert [name for name in "abc" if shelf.get(name)] == ["a", "c"]
    for name, size in (("a", 0), ("c", 500)):
        os.truncate(shelf._path(name), size)
        assert shelf.get(name) is None


def test_writers_of_one_entry_never_leave_a_reader_a_mixture(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPRUNE_CACHE", str(tmp_path))

    def write_and_read(number):
        Shelf("key").put("name", Entry(number, bytes([number]) * 100_000))
        return Shelf("key").get("name")

    with ThreadPoolExecutor(4) as pool:
        assert all(blob == bytes([facts]) * 100_000 for facts, blob in pool.map(write_and_read, range(100)))

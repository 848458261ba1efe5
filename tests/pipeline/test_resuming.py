import errno
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest

import edgeprune
from edgeprune import cache, graph
from edgeprune.pipeline import pruning
from edgeprune.records import read_report
from edgeprune.training import loop, optimizer, trainer
from tests.nets import stripes

# Each build is forked from one process that has its imports done, and is killed on some call of one function.
KILLED_BUILDS = """
import collections, json, os, signal, sys, types
import edgeprune, pytest
from edgeprune import graph, harness, models, quantize, tasks
from edgeprune.output.manifest import Manifest
from edgeprune.pipeline import build
from edgeprune.report import gathering
from edgeprune.search import pruner
from edgeprune.training import loop, trainer
from edgeprune.training.optimizer import Soap
from tests.agent_double import use_agent_double
from tests.nets import trained_classifier

use_agent_double(pytest.MonkeyPatch())
gathering.MEASURING_SECONDS, loop.CHECKPOINT_SECONDS, trainer.fine_tuning_rate = 0.1, 10, lambda *_: 0.004
loop.clock = types.SimpleNamespace(now=lambda: calls["step"])
options = dict(model=trained_classifier(), data=sys.argv[1], out=sys.argv[2], target="cpu", ratio=0.5, rounds=2, epochs=8)
models.prepare(options["model"], options["data"])
PLACES = {
    "export": (graph, "simplify"), "score": (tasks, "evaluate"), "quantize": (quantize, "compress"),
    "analyse": (pruner, "ImportanceAnalysis"), "step": (Soap, "step"), "measure": (harness, "measure"),
    "write": (build, "write_preprocess"), "publish": (Manifest, "write"),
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
        ("analyse", 1),
        ("step", 60),
        ("analyse", 1),
        ("step", 30),
    ]
    kills += [("export", 1), ("quantize", 1), ("measure", 1), ("write", 1), ("publish", 1), None]
    ended = subprocess.run(
        [sys.executable, "-c", KILLED_BUILDS, stripes_file, tmp_path / "out", json.dumps(kills)],
        cwd=Path(__file__).parents[2],
        env={
            **os.environ,
            "EDGEPRUNE_CACHE": str(tmp_path / "cache"),
            "OMP_NUM_THREADS": "1",
            "CUDA_VISIBLE_DEVICES": "",  # CUDA does not survive a fork.
        },
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    runs = list(map(json.loads, ended.stdout.splitlines()))

    def calls(name):
        return sum(run.get(name, 0) for run in runs)

    # Each was done twice, for the dense model and the pruned one, and begun once more for each kill.
    assert (
        calls("export"),
        calls("quantize"),
        calls("analyse"),
    ) == (4, 4, 4)
    assert runs[5]["step"] < 60 and runs[-1].keys() <= {"score", "write", "measure", "publish"}
    report, (x, y) = read_report(tmp_path / "out"), stripes(200, seed=5)
    assert [layer.width_after for layer in report.layers] == [16, 16, 16, 32, 4]
    assert (graph.Runner(graph.load(report.folder / "model.onnx"))([x])[0].argmax(1) == y).mean() > 0.95


def interrupted_at(monkeypatch, count, error=KeyboardInterrupt):
    """Gives the list that counts the optimizer's steps. The training's clock reads that count."""
    steps, step = [], optimizer.Soap.step

    def counted(self):
        steps.append(1)
        if len(steps) == count:
            raise error
        step(self)

    monkeypatch.setattr(loop, "CHECKPOINT_SECONDS", 10)
    monkeypatch.setattr(loop, "clock", SimpleNamespace(now=lambda: len(steps)))
    monkeypatch.setattr(optimizer.Soap, "step", counted)
    return steps


@pytest.mark.parametrize("goal, trials", [({}, 2), ({"speedup": 1.1}, 2), ({"sparsity": 0.5}, 0)], ids=str)
def test_ctrl_c_in_training_loses_neither_the_goal_nor_the_zeros_nor_the_plan(
    build, monkeypatch, goal, trials, trained, tmp_path, on_the_cpu
):
    monkeypatch.setattr(trainer, "fine_tuning_rate", lambda *_: 0.01)
    steps = interrupted_at(monkeypatch, 60)
    with pytest.raises(KeyboardInterrupt):
        build(**goal, ratio=None, epochs=3, target="cpu-arm64")
    report = build(**goal, ratio=None, epochs=3, target="cpu-arm64")
    # Only the steps since the last checkpoint are made twice.
    assert 3 * 25 - 10 <= len(steps) < 3 * 25 + 25 and len(report.trials) == trials
    assert report.final.macs < report.baseline.macs or round(report.layers[2].sparsity, 2) == 0.5
    cache.clear()
    again = edgeprune.build({}, model=trained, plan=report.folder, out=tmp_path / "again")
    assert (again.folder / "model.onnx").read_bytes() == (report.folder / "model.onnx").read_bytes()


def test_train_carries_on(trained, stripes_file, tmp_path, monkeypatch, on_the_cpu):
    monkeypatch.setattr("edgeprune.pipeline.baseline.best_rate", lambda *_: 0.01)
    steps, options = (
        interrupted_at(monkeypatch, 90),
        {"model": trained, "data": stripes_file, "out": tmp_path},
    )
    with pytest.raises(KeyboardInterrupt):
        edgeprune.train(**options, epochs=4)
    assert edgeprune.train(**options, epochs=4).value > 90 and 95 <= len(steps) < 125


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
    first = build(target="jetson-orin-nano")
    with monkeypatch.context() as patch:
        patch.setattr(pruning, "prune_to_ratio", None)
        patch.setattr(graph, "export", None)
        assert build(target="jetson-agx-orin").final.macs == first.final.macs
    changed = type(trained)(*trained, type(trained)())
    changed.register_forward_hook(lambda module, inputs, output: output * 2)
    monkeypatch.setattr(graph, "export", None)
    with pytest.raises(TypeError, match="not callable"):
        build(model=changed, target="jetson-agx-orin")

"""What the benchmarks share: running a build as a user does, and timing files side by side."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from int8_quantizers import onnx_runtime

from edgeprune import device, graph, harness, tasks
from edgeprune.records import read_report
from edgeprune.target import load_target


def edgeprune(*words):
    """Run the command with an empty cache. Gives its exit code, wall seconds and peak memory in GB."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory() as cache:
        script = Path(sys.executable).with_name("edgeprune")
        command = [*([script] if script.exists() else [sys.executable, "-m", "edgeprune"]), *map(str, words)]
        process = subprocess.Popen(command, env={**os.environ, "EDGEPRUNE_CACHE": cache})
        _, status, usage = os.wait4(process.pid, 0)
    return os.waitstatus_to_exitcode(status), time.monotonic() - started, usage.ru_maxrss / 1e6


def build(out, *words):
    code, seconds, gigabytes = edgeprune("build", "--out", out, *words)
    print(f"exit {code} after {seconds:.0f} s, peak memory {gigabytes:.1f} GB")
    return read_report(Path(out))


def write_batches(split, count, folder):
    folder.mkdir(parents=True, exist_ok=True)
    for index, batch in enumerate(split.sample(count, 0).batches(8)):
        np.save(folder / f"{index:05}.npy", batch.inputs[0])
    return folder


def ort_int8(source, split, out):
    """ONNX Runtime's own quantizer at its fastest: unsigned activations, per-channel weights."""
    with tempfile.TemporaryDirectory() as scratch:
        onnx_runtime(str(source), write_batches(split, 128, Path(scratch) / "batches"), str(out))
    return out


def side_by_side(paths, seconds=3):
    """Each file's median ms on ONNX Runtime, at batch 1 on one thread, in interleaved fresh processes."""
    with device.connect(load_target("cpu")) as cpu:
        measured = harness.measure(paths, cpu, seconds=seconds * len(paths), min_rounds=7)
    return {name: one.latency.p50_ms for name, one in measured.items()}


def accuracy(path, dataset):
    return tasks.evaluate(graph.Runner(graph.load(path)), dataset.val, dataset.task).value

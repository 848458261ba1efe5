"""How often is a 5% gate right, and how long does it take?

    python benchmarks/gate_reliability.py [--case self|slower] [--load quiet|loaded] [--runs 100]

`self` gates a model against itself. `slower` gates it against a copy with more layers, whose true
slowdown, about 15%, is first measured with ONNX Runtime alone. `loaded` keeps one core and the
memory bus busy. Each run is the installed `edgeprune gate` with its defaults, timed from start to exit.
"""

import argparse
import itertools
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

SHAPE = (1, 32, 20, 20)
LAYERS, SLOWER_LAYERS = 21, 24
VERDICTS = {0: "pass", 1: "fail", 4: "inconclusive"}


def write_model(path: Path, layers: int) -> Path:
    """A stack of equal convolutions, so that its time grows in step with `layers`."""
    random, width = np.random.default_rng(0), SHAPE[1]
    nodes, weights = [], []
    for n in range(layers):
        weight = random.normal(0, (2 / (9 * width)) ** 0.5, (width, width, 3, 3)).astype(np.float32)
        weights.append(numpy_helper.from_array(weight, f"w{n}"))
        nodes.append(helper.make_node("Conv", [f"x{n}", f"w{n}"], [f"c{n}"], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{n}"], [f"x{n + 1}"]))
    ends = [[helper.make_tensor_value_info(f"x{n}", onnx.TensorProto.FLOAT, SHAPE)] for n in (0, layers)]
    graph = helper.make_graph(nodes, "stack", *ends, weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path)
    return path


def true_slowdowns(slower: Path, baseline: Path, repeats: int = 9) -> list[float]:
    """In percent, with none of edgeprune's code: new sessions each repeat, and the medians of 1,000 runs."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    feed = {"x0": np.random.default_rng(0).normal(size=SHAPE).astype(np.float32)}
    slowdowns = []
    for _ in range(repeats):
        sessions = [onnxruntime.InferenceSession(path, options) for path in (slower, baseline)]
        seconds = [[], []]
        for _, turn, _ in itertools.product(range(50), range(2), range(20)):
            started = time.perf_counter()
            sessions[turn].run(None, feed)
            seconds[turn].append(time.perf_counter() - started)
        slowdowns.append(100 * (np.median(seconds[0]) / np.median(seconds[1]) - 1))
    return slowdowns


def churn() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    values = np.ones(16 << 20, np.float32)  # larger than the cache that the cores share
    while True:
        np.sqrt(values, out=values)


@contextmanager
def one_core_loaded() -> Iterator[None]:
    process = multiprocessing.get_context("spawn").Process(target=churn, daemon=True)
    process.start()
    try:
        yield
        if not process.is_alive():
            sys.exit("The load stopped early, so these runs do not count.")
    finally:
        process.terminate()
        process.join()


def gate_once(model: Path, baseline: Path) -> tuple[str, float]:
    command = [Path(sys.executable).with_name("edgeprune"), "gate", model, "--target", "cpu"]
    started = time.perf_counter()
    done = subprocess.run(
        [*command, "--baseline", baseline, "--max-slowdown", "5"], capture_output=True, text=True
    )
    # A crash also exits with 1, and must not count as a slowdown caught.
    if done.returncode not in VERDICTS or not done.stdout.startswith("Gate "):
        sys.exit(f"edgeprune gate gave no verdict:\n{done.stderr}")
    return VERDICTS[done.returncode], time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--case", nargs="+", choices=["self", "slower"], default=["self", "slower"])
    parser.add_argument("--load", nargs="+", choices=["quiet", "loaded"], default=["quiet", "loaded"])
    parser.add_argument("--runs", type=int, default=100, help="for each case under each load")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        baseline = write_model(Path(folder, "baseline.onnx"), LAYERS)
        models = {"self": baseline, "slower": write_model(Path(folder, "slower.onnx"), SLOWER_LAYERS)}
        if "slower" in options.case:
            low, middle, high = np.percentile(true_slowdowns(models["slower"], baseline), [0, 50, 100])
            print(f"True slowdown, with no load: {middle:.1f}% (repeats from {low:.1f} to {high:.1f})\n")
        print("| Case | Load | Pass | Fail | Inconclusive | Median s | Longest s |\n" + "|---" * 7 + "|")
        for load, case in itertools.product(options.load, options.case):
            with one_core_loaded() if load == "loaded" else nullcontext():
                runs = [gate_once(models[case], baseline) for _ in range(options.runs)]
            counts, seconds = Counter(verdict for verdict, _ in runs), [taken for _, taken in runs]
            cells = [case, load, *(counts[verdict] for verdict in VERDICTS.values())]
            cells += [f"{np.median(seconds):.1f}", f"{max(seconds):.1f}"]
            print("| " + " | ".join(map(str, cells)) + " |", flush=True)


if __name__ == "__main__":
    main()

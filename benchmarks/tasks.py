"""A detector on BCCD and a segmenter on CamVid: built for the CPU, for Jetson and for TensorRT-RTX.

    python benchmarks/tasks.py BCCD CAMVID OUT [--seconds 900] [--only detector|segmenter] [--no-timing]

Baselines and builds that OUT already holds are not repeated; latencies always are. The detector needs
`pip install ultralytics`.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

from common import build, edgeprune, side_by_side

from edgeprune.records import read_report

HERE = Path(__file__).parent


def detector(args, out):
    if not (out / "baseline.json").exists():
        subprocess.run([sys.executable, HERE / "yolo_baseline.py", args.bccd, out], check=True)
    print("ultralytics' own validator:", json.loads((out / "baseline.json").read_text()))
    return "--model", out / "trained.pt", "--allow-pickle", "--data", args.bccd


def segmenter(args, out):
    if not (out / "preprocess.json").exists():
        model = ("--model", f"{HERE / 'nets.py'}:Segmenter", "--data", args.camvid, "--ignore-index", 11)
        edgeprune("train", *model, "--mirror", "--time-budget", "8m", "--out", out)
    return "--model", out, "--data", args.camvid


def built(out, *words):
    return read_report(out) if (out / "report.json").exists() else build(out, *words)


def run(task, args):
    out = args.out / task.__name__
    source = task(args, out / "trained")
    goal = ("--max-drop", 2, "--time-budget", f"{args.seconds}s")
    report = built(out / "cpu", *source, "--target", "cpu", *goal)
    before, after = report.baseline.accuracy, report.final.accuracy
    print(
        f"{task.__name__}: {before.metric} {before.value:.2f} to {after.value:.2f}, in {report.seconds['total']:.0f} s"
    )
    quantized = built(out / "int8", *source, "--target", "cpu", "--ratio", 0, "--epochs", 0)
    print(f"  quantized only: {quantized.final.accuracy.value:.2f}")
    for target in ("jetson", "rtx"):
        other = built(out / target, *source, "--target", target, "--ratio", 0.25, "--time-budget", "90s")
        engine = (other.folder / "model.engine").exists()
        print(
            f"  for {target}: {other.final.precision}, {other.final.accuracy.value:.2f} simulated, engine: {engine}"
        )
    if not args.no_timing:
        files = {"FP32": "cpu/baseline.onnx", "INT8": "int8/model.onnx", "built": "cpu/model.onnx"}
        ms = side_by_side({name: out / path for name, path in files.items()})
        print(*(f"  {name} {ms[name]:.2f} ms, {ms[name] / ms['built']:.2f}x" for name in files), sep="\n")


if __name__ == "__main__":
    tasks = {task.__name__: task for task in (detector, segmenter)}
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("bccd", "camvid", "out"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=int, default=900)
    parser.add_argument("--only", choices=tasks)
    parser.add_argument("--no-timing", action="store_true")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else tasks:
        run(tasks[name], arguments)

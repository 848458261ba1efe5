"""Accuracy against latency: edgeprune beside the tuned peer, at equal build time.

    python benchmarks/frontier.py IMAGENETTE OUT [--model SPEC] [--seconds 300] [--plot FILE.svg]
        [--ours "--max-drop 2" ...] [--peer SIZE:RATIO:RATE ...]

Builds that OUT already holds are not repeated. All files are then scored on the whole held-out split and timed
side by side in one run. The peer's latency at our accuracy is read off its own frontier, log-linearly.
"""

import argparse
import subprocess
import sys
from pathlib import Path

import numpy as np
from common import accuracy, build, ort_int8, side_by_side

from edgeprune import data

OURS = ["--max-drop 2", "--max-drop 2 --seed 1", "--max-drop 2 --seed 2 --no-resize"]
PEER = ["160:0.1:2e-3", "160:0.25:4e-3", "128:0.1:2e-3"]


def files(args):
    found = {}
    for options in args.ours or OURS:
        out = args.out / "_".join(options.replace("--", "").split())
        if not (out / "report.json").exists():
            source = ("--model", args.model, "--data", args.images, "--input-size", args.size)
            build(out, *source, "--target", "cpu", "--time-budget", f"{args.seconds}s", *options.split())
        found[f"edgeprune {options}"] = out / "model.onnx"
    for setting in args.peer or PEER:
        path = args.out / f"peer_{setting.replace(':', '_')}.onnx"
        if not path.exists():
            script = Path(__file__).with_name("torch_pruning_peer.py")
            words = (script, args.model, args.images, args.size, *setting.split(":"), args.seconds, path)
            subprocess.run([sys.executable, *map(str, words)], check=True)
        found[f"peer {setting}"] = path
    return found


def frontier(points):
    """The (accuracy, ms) points that no other beats on both, least accurate first."""
    return sorted(p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points))


def ms_at(points, top1):
    """None outside the range that the points cover."""
    scores, ms = np.array(frontier(points)).T
    return float(np.exp(np.interp(top1, scores, np.log(ms)))) if scores[0] <= top1 <= scores[-1] else None


def plot(series, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure, axes = pyplot.subplots(figsize=(7, 4), layout="constrained")
    for (name, points), colour in zip(series.items(), ("C0", "C1", "C1"), strict=True):
        if points:
            scores, ms = np.array(frontier(points)).T
            axes.plot(ms, scores, "o--" if "full" in name else "s-", color=colour, label=name)
    axes.set(xscale="log", xlabel="Latency in ms (ONNX Runtime, one thread)", ylabel="Top-1")
    axes.xaxis.set(major_formatter=ticker.ScalarFormatter(), minor_formatter=ticker.FormatStrFormatter("%g"))
    axes.grid(alpha=0.3, which="both")
    axes.legend()
    figure.savefig(path, metadata={"Date": None})


def main(args):
    paths = files(args)
    built = next(iter(paths.values()))
    dataset = data.open_for_model(args.images, built, [(1, 3, args.size, args.size)])
    paths["FP32"] = built.with_name("baseline.onnx")
    paths[f"peer {args.size}: INT8 alone"] = ort_int8(paths["FP32"], dataset.train, args.out / "int8.onnx")
    ms = side_by_side(paths)
    points = {name: (accuracy(path, dataset), ms[name]) for name, path in paths.items()}
    ours = {name: point for name, point in points.items() if name.startswith("edgeprune")}
    series = {
        "edgeprune": list(ours.values()),
        "Torch-Pruning + ORT": [p for name, p in points.items() if name.startswith("peer")],
        "Torch-Pruning + ORT, full resolution": [
            p for name, p in points.items() if name.startswith(f"peer {args.size}:")
        ],
    }
    print(
        "| Model | Top-1 | ms | Against the peer | Against the peer at full resolution |\n|---|---|---|---|---|"
    )
    for name, (top1, latency) in points.items():
        rivals = [ms_at(peer, top1) if name in ours else None for peer in list(series.values())[1:]]
        gains = " | ".join(f"{rival / latency:.2f}x" if rival else "" for rival in rivals)
        print(f"| {name} | {top1:.2f} | {latency:.3f} | {gains} |")
    if args.plot:
        plot(series, args.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", default="timm:resnet18.a1_in1k")
    parser.add_argument("--size", type=int, default=160)
    parser.add_argument("--seconds", type=int, default=300)
    parser.add_argument("--ours", action="append")
    parser.add_argument("--peer", action="append")
    parser.add_argument("--plot", type=Path)
    main(parser.parse_args())

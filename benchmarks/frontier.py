"""Accuracy against latency: edgeprune beside the tuned peer, with equal time and cores for each build.

    python benchmarks/frontier.py IMAGENETTE CIFAR10 OUT [WORKLOAD ...] [--plot FILE.svg]

Builds that OUT already holds are not repeated. Each workload's files are then scored on the whole held-out split
and timed side by side in one run. The peer's latency at our accuracy is read off its own frontier, log-linearly.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
from common import accuracy, build, edgeprune, on_cores, side_by_side

from edgeprune import data

HERE = Path(__file__).parent
CHECK_SECONDS = 100


class Workload(NamedTuple):
    model: str  # One of nets.py's is first trained on CIFAR-10.
    size: int
    seconds: int
    cores: int
    peer: str  # Its settings, each as working size, ratio and learning rate.
    ours: tuple = ("--max-drop 2", "--max-drop 2 --no-resize")
    checks: tuple = ()  # Builds that show whether a goal holds. They get CHECK_SECONDS, and face no peer.


WORKLOADS = {
    "resnet18": Workload(
        "timm:resnet18.a1_in1k", 160, 300, 2, "160:0:0 144:0:0 160:0.1:2e-3 160:0.25:4e-3 128:0.1:2e-3"
    ),
    "resnet50": Workload(
        "timm:resnet50.a1_in1k",
        160,
        600,
        2,
        "160:0:0 144:0:0 128:0:0 112:0:0 128:0.1:5e-4",
        ("--max-drop 2",),
    ),
    "mobilenetv2": Workload(
        "timm:mobilenetv2_100.ra_in1k",
        160,
        600,
        1,
        "160:0:0 144:0:0 128:0:5e-4 160:0.1:1e-3",
        checks=("--ratio 0 --epochs 0", "--speedup 2", "--latency-ms 0.5"),
    ),
    "resnet20": Workload(
        "resnet20",
        32,
        300,
        1,
        "32:0:0 28:0:2e-3 32:0.25:4e-3 32:0.5:4e-3",
        tuple(f"--max-drop 2 --seed {seed}" for seed in range(5)),
    ),
    "deit": Workload("timm:deit_tiny_patch16_224.fb_in1k", 224, 300, 1, "224:0:0 192:0:0 160:0:0"),
}


class Runs:
    def __init__(self, name, imagenette, cifar10, out):
        self.workload, self.out = WORKLOADS[name], out / name
        self.model, self.images = self.workload.model, imagenette
        if ":" not in self.model:
            factory, self.model, self.images = (
                f"{HERE / 'nets.py'}:{self.model}",
                self.out / "trained",
                cifar10,
            )
            if not self.model.exists():
                options = (
                    "--input-size",
                    self.workload.size,
                    "--epochs",
                    12,
                    "--mirror",
                    "--out",
                    self.model,
                )
                edgeprune("train", "--model", factory, "--data", cifar10, *options)
        self.out.mkdir(parents=True, exist_ok=True)

    def ours(self, options):
        out = self.out / "_".join(options.replace("--", "").split())
        if not (out / "report.json").exists():
            source = ("--model", self.model, "--data", self.images, "--input-size", self.workload.size)
            seconds = CHECK_SECONDS if options in self.workload.checks else self.workload.seconds
            with on_cores(self.workload.cores):
                build(out, *source, "--target", "cpu", "--time-budget", seconds, *options.split())
        return out / "model.onnx"

    def peer(self, setting):
        path = self.out / f"peer_{setting.replace(':', '_')}.onnx"
        if not path.exists():
            words = (
                self.model,
                self.images,
                self.workload.size,
                *setting.split(":"),
                self.workload.seconds,
                path,
            )
            with on_cores(self.workload.cores):
                subprocess.run([sys.executable, HERE / "torch_pruning_peer.py", *map(str, words)], check=True)
        return path

    def points(self):
        """Top-1 and milliseconds, by name."""
        paths = {f"edgeprune {options}": self.ours(options) for options in self.workload.ours}
        paths |= {f"check {options}": self.ours(options) for options in self.workload.checks}
        paths |= {f"peer {setting}": self.peer(setting) for setting in self.workload.peer.split()}
        built, size = next(iter(paths.values())), self.workload.size
        dataset = data.open_for_model(self.images, built, [(1, 3, size, size)])
        paths["FP32"] = built.with_name("baseline.onnx")
        ms = side_by_side(paths, seconds=1)
        return {name: (accuracy(path, dataset), ms[name]) for name, path in paths.items()}


def series_of(points, size):
    starts = {
        "edgeprune": "edgeprune",
        "Torch-Pruning + ORT": "peer",
        "Torch-Pruning + ORT, full resolution": f"peer {size}:",
    }
    return {
        label: frontier([point for name, point in points.items() if name.startswith(start)])
        for label, start in starts.items()
    }


def frontier(points):
    """The (accuracy, ms) points that no other beats on both, least accurate first."""
    return sorted(p for p in points if not any(q != p and q[0] >= p[0] and q[1] <= p[1] for q in points))


def gain(point, rivals):
    """By the two rivals that do best, so that a further one never helps us. Past their ends, only a bound is known."""
    (top1, latency), (scores, ms) = point, np.array(rivals).T
    below, above = np.flatnonzero(scores <= top1), np.flatnonzero(scores > top1)
    pairs = [[low, high] for low in below for high in above] or [slice(None)]
    ratio = min(np.exp(np.interp(top1, scores[pair], np.log(ms[pair]))) for pair in pairs) / latency
    return f"{'under ' * int(top1 < scores[0])}{'over ' * int(top1 > scores[-1])}{ratio:.2f}x"


def plot(results, path):
    from matplotlib import pyplot, ticker

    pyplot.rcParams["svg.fonttype"] = "none"
    figure = pyplot.figure(figsize=(9, 3 * -(-len(results) // 2)), layout="constrained")
    for place, (workload, series) in enumerate(results.items(), 1):
        axes = figure.add_subplot(-(-len(results) // 2), 2, place)
        for (label, points), style in zip(series.items(), ("C0s-", "C1o-", "C1o:"), strict=True):
            scores, ms = np.array(points).T
            axes.plot(ms, scores, style, label=label)
        axes.set(xscale="log", title=workload, xlabel="ms (ONNX Runtime, one thread)", ylabel="Top-1")
        axes.xaxis.set(
            major_locator=ticker.LogLocator(subs=(1, 2, 3, 5)), minor_formatter=ticker.NullFormatter()
        )
        axes.xaxis.set_major_formatter("{x:g}")
        axes.grid(alpha=0.3)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=3)
    figure.savefig(path, metadata={"Date": None})


def main(args):
    results = {}
    for workload in args.workloads or WORKLOADS:
        points = Runs(workload, args.imagenette, args.cifar10, args.out).points()
        results[workload] = series = series_of(points, WORKLOADS[workload].size)
        print(
            f"\n| {workload} | Top-1 | ms | Over the peer | Over the peer at full resolution |\n{'|---' * 5}|"
        )
        for name, point in points.items():
            gains = [
                gain(point, peer) if name.startswith("edgeprune") else "" for peer in [*series.values()][1:]
            ]
            print(f"| {name} | {point[0]:.2f} | {point[1]:.3f} | {' | '.join(gains)} |", flush=True)
    if args.plot:
        plot(results, args.plot)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("imagenette", "cifar10", "out"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--plot", type=Path)
    main(parser.parse_args())

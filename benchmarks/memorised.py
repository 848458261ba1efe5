"""Whether the default goal holds for classifiers that have memorised their training data.

    python benchmarks/memorised.py IMAGENETTE CIFAR10 OUT [WORKLOAD ...] [--seeds N]

Each model is fine-tuned by a plain PyTorch loop until it scores 99.5 on its training set, and is then built with
`--max-drop 1`. The test split is kept outside the data folder, so no build can see it. What OUT already holds is
not made again.
"""

import argparse
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import nets
import numpy as np
import torch
from common import accuracy, build, side_by_side
from torch.nn import functional as F

from edgeprune import data, models
from edgeprune.records import read_report


class Workload(NamedTuple):
    source: str
    size: int
    train: int
    val: int
    learning_rate: float
    seconds: int


WORKLOADS = {
    "resnet18": Workload("imagenette", 128, 2000, 500, 5e-4, 150),
    "mobilenetv2": Workload("cifar10", 96, 5000, 2000, 5e-4, 240),
    "vgg6": Workload("cifar10", 32, 10_000, 5000, 2e-3, 90),
}


def link_splits(source, workload, folder):
    """Draws train from the source's training set, and val and test from its held-out set."""
    random = np.random.default_rng(0)
    train, held_out = (
        random.permutation(sorted(source.glob(f"{split}/*/*"))) for split in ("train", "[vt][ae][ls]*")
    )
    splits = {"data/train": train[: workload.train], "data/val": held_out[: workload.val]}
    for name, paths in {**splits, "test/val": held_out[workload.val :]}.items():
        for path in paths:
            link = folder / name / path.parent.name / path.name
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(path.resolve())
    (folder / "test/train").symlink_to((folder / "data/train").resolve())


def memorise(name, workload, folder):
    torch.manual_seed(0)
    net = getattr(nets, name)().to(memory_format=torch.channels_last)
    train = models.prepare(net, folder / "data", input_size=(workload.size,) * 2).dataset.train
    (x,), y = train.batch(range(len(train)))
    x, y = torch.from_numpy(x), torch.from_numpy(y)
    optimizer = torch.optim.AdamW(net.parameters(), workload.learning_rate, fused=True)
    schedule, top1 = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.85), 0
    while top1 < 99.5:
        right = 0
        for rows in torch.randperm(len(x)).split(50):
            logits = net(x[rows])
            optimizer.zero_grad()
            F.cross_entropy(logits, y[rows]).backward()
            optimizer.step()
            right += int((logits.argmax(1) == y[rows]).sum())
        schedule.step()
        print(f"{name}: {(top1 := 100 * right / len(x)):.1f} on train", flush=True)
    torch.save(net.state_dict(), folder / "weights.pt")


def results(name, args):
    """Yields each seed's drop on val, drop on test and speed-up over quantizing alone."""
    workload, folder = WORKLOADS[name], args.out / name
    if not folder.exists():
        link_splits(getattr(args, workload.source), workload, folder)
    if not (folder / "weights.pt").exists():
        memorise(name, workload, folder)
    model = ("--model", f"{Path(__file__).with_name('nets.py')}:{name}", "--weights", folder / "weights.pt")
    options = (*model, "--data", folder / "data", "--input-size", workload.size, "--target", "cpu")
    goals = {"quantized": ("--ratio", 0, "--epochs", 0)} | {
        f"seed{seed}": ("--max-drop", 1, "--time-budget", workload.seconds, "--seed", seed)
        for seed in range(args.seeds)
    }
    for label, goal in goals.items():
        if not (folder / label / "report.json").exists():
            build(folder / label, *options, *goal)
    paths = {label: folder / label / "model.onnx" for label in goals}
    ms, shape = side_by_side(paths, seconds=1), [(1, 3, workload.size, workload.size)]
    splits = [data.open_for_model(folder / split, paths["quantized"], shape) for split in ("data", "test")]
    dense = [accuracy(folder / "quantized/baseline.onnx", split) for split in splits]
    print(f"{name}: {dense[0]:.2f} on val, {dense[1]:.2f} on test, {ms['quantized']:.3f} ms quantized")
    for label in list(goals)[1:]:
        drops = [before - accuracy(paths[label], split) for before, split in zip(dense, splits, strict=True)]
        speedup, seconds = ms["quantized"] / ms[label], read_report(folder / label).seconds["total"]
        print(f"| {name} | {label} | {seconds:.0f} s | {drops[0]:.2f} | {drops[1]:.2f} | {speedup:.2f}x |")
        yield *drops, speedup


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for folder in ("imagenette", "cifar10", "out"):
        parser.add_argument(folder, type=Path)
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    rows = [row for name in args.workloads or WORKLOADS for row in results(name, args)]
    val, test, speedups = zip(*rows, strict=True)
    print(
        f"Worst drop on val {max(val):.2f}, mean drop on test {mean(test):.2f}, median {median(speedups):.2f}x"
    )

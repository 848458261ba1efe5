"""How long the commands take: refusals, each verb and its Python twin, an unchanged rebuild, ten times the data.

python benchmarks/commands.py IMAGENETTE CIFAR10 [quick] [verbs] [scale]
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from common import edgeprune

NETS = Path(__file__).with_name("nets.py")


def timed(*words, codes=(0,)):
    started = time.monotonic()
    ended = subprocess.run([sys.executable, *map(str, words)], capture_output=True, text=True)
    assert ended.returncode in codes, ended.stderr
    return time.monotonic() - started, ended.stderr.strip().rpartition("\n")[2]


def quick(images, cifar):
    build = ("build", "--model", "timm:resnet18.a1_in1k", "--target", "cpu", "--data")
    for name, words in {
        "--help": ("--help",),
        "targets": ("targets",),
        "doctor": ("doctor",),
        "cache": ("cache",),
        "a mistyped option": (*build, images, "--max-dorp", 1),
        "a mistyped target": (*build, images, "--target", "jetsen"),
        "a mistyped data folder": (*build, f"{images}e"),
        "a mistyped model file": (*build, images, "--model", NETS.with_name("net.py:resnet20")),
    }.items():
        runs = [timed("-m", "edgeprune", *words, codes=(0, 2)) for _ in range(5)]
        print(f"{name:28}{median(seconds for seconds, _ in runs):6.2f} s  {runs[0][1][-40:]}")


def both_ways(verb, *arguments, fresh=False, **options):
    """Seconds from the command line and from Python, each in a new process."""
    words = [word for key, value in options.items() for word in (f"--{key.replace('_', '-')}", value)]
    call = f"import edgeprune; edgeprune.{verb}(*{arguments!r}, **{options!r})"
    seconds = []
    for way in (("-m", "edgeprune", verb, *arguments, *words), ("-c", call)):
        if fresh:
            timed("-m", "edgeprune", "cache", "--clear")
        seconds.append(timed(*way)[0])
    return "{:7.1f} s{:7.1f} s".format(*seconds)


def verbs(images, cifar):
    inputs = {
        "small": {"model": "edgeprune.pipeline.demonstration:small_cnn", "data": "digits", "input_size": 32},
        "large": {"model": "timm:resnet50.a1_in1k", "data": str(subset(images, 10)), "input_size": 160},
    }
    for size, given in inputs.items():
        trained, built = f"{size}-trained", f"{size}-built"
        options = given | {"target": "cpu", "ratio": 0.25, "epochs": 0, "out": built}
        options |= {"model": trained} if size == "small" else {}
        print(
            size, "\n  inspect  ", both_ways("inspect", model=given["model"], input_size=given["input_size"])
        )
        print("  train    ", both_ways("train", **given, epochs=3 if size == "small" else 0.25, out=trained))
        print("  build    ", both_ways("build", fresh=True, **options))
        print("  unchanged", both_ways("build", **options))
        print("  bench    ", both_ways("bench", built, target="cpu"))
        print(
            "  gate     ",
            both_ways("gate", built, target="cpu", baseline=f"{built}/baseline.onnx", max_slowdown=5),
        )


def subset(folder, step):
    """Every `step`th image, linked."""
    root = Path(f"{folder.name}-{step}").resolve()
    for path in sorted(folder.glob("*/*/*"))[::step]:
        (link := root / path.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(path)
    return root


def scale(images, cifar):
    model = ("--model", f"{NETS}:two_convolutions")
    edgeprune("train", *model, "--data", tenth := subset(cifar, 10), "--epochs", 2, "--out", "cnn")
    for data in (tenth, cifar):
        words = ("--model", "cnn", "--data", data, "--target", "cpu", "--ratio", 0.5, "--epochs", 2)
        _, seconds, gigabytes = edgeprune("build", *words, "--out", f"{data.name}-built")
        print(f"{len(list(data.glob('*/*/*')))} images: {seconds:.1f} s, {gigabytes:.2f} GB", flush=True)


if __name__ == "__main__":
    folders = [Path(word).resolve() for word in sys.argv[1:3]]
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        os.environ["EDGEPRUNE_CACHE"] = scratch
        for part in (quick, verbs, scale):
            if part.__name__ in (sys.argv[3:] or [part.__name__]):
                part(*folders)

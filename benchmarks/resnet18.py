"""ResNet-18 on Imagenette at ratio 0.25, beside the unpruned model under ONNX Runtime's own INT8.

python benchmarks/resnet18.py IMAGENETTE OUT [--case 5m|untrained|rtx]
"""

import argparse
from pathlib import Path

from common import build, ort_int8, side_by_side

from edgeprune import data

CASES = {
    "5m": ("--target", "cpu", "--time-budget", "5m"),
    "untrained": ("--target", "cpu", "--epochs", "0"),
    "rtx": ("--target", "rtx", "--time-budget", "5m"),
}


def run(images, out, case):
    model = ("--model", "timm:resnet18.a1_in1k", "--data", images, "--input-size", 160)
    report = build(out, *model, "--ratio", 0.25, *CASES[case])
    before, after = report.baseline.accuracy, report.final.accuracy
    print(f"{case}: top-1 {before.value:.2f} to {after.value:.2f} on {after.count} images")
    if case == "rtx":
        print(f"model.engine: {(out / 'model.engine').stat().st_size / 1e6:.1f} MB")
        return
    dataset = data.open_for_model(images, out / "model.onnx", [(1, 3, 160, 160)])
    peer = ort_int8(out / "baseline.onnx", dataset.train, out / "ort-int8.onnx")
    ms = side_by_side({"FP32": out / "baseline.onnx", "ORT INT8": peer, "edgeprune": out / "model.onnx"})
    print(*(f"{name} {value:.3f} ms" for name, value in ms.items()), sep=", ")
    print(f"{ms['ORT INT8'] / ms['edgeprune']:.2f}x the speed of ONNX Runtime's INT8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--case", choices=CASES, action="append")
    args = parser.parse_args()
    for case in args.case or CASES:
        run(args.images, args.out / case, case)

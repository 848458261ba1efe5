"""INT8 with default settings and no pruning, beside ONNX Runtime's quantizer, NNCF and Model Optimizer.

    python benchmarks/int8.py --data IMAGENETTE [--peers PYTHON] [--models NAME ...] [--memory]

`--peers` is an interpreter that has nncf and nvidia-modelopt[onnx]; they pin versions, so give them an
environment of their own. Every quantizer gets the same float model and calibration images, in a process of
its own. CPU forms are scored and timed side by side on ONNX Runtime, at batch 1 on one thread. TensorRT
forms are scored in simulation and built with tensorrt-rtx. `--memory` repeats edgeprune's run with ten
times the calibration images.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from common import write_batches

from edgeprune import device, graph, harness, models, tasks
from edgeprune.errors import EdgepruneError
from edgeprune.graph import layers
from edgeprune.graph.edit import operand, unpack
from edgeprune.target import load_target

SIZES = {
    "resnet18.a1_in1k": 160,
    "resnet50.a1_in1k": 160,
    "mobilenetv2_100.ra_in1k": 160,
    "mobilenetv3_large_100.ra_in1k": 160,
    "efficientnet_b0.ra_in1k": 160,
    "deit_tiny_patch16_224.fb_in1k": 224,
}
FOR_CPU = ("edgeprune-cpu", "ort-minmax", "ort-percentile", "ort-products-only", "nncf")
FOR_TENSORRT = ("edgeprune-tensorrt", "ort-symmetric", "modelopt")
ELSEWHERE = ("nncf", "modelopt")


def quantized(quantizer, source, batches, peers):
    """The quantized file and what it cost to make; no file, and the reason, if that failed."""
    if quantizer in ELSEWHERE and not peers:
        return None, "not run: give --peers"
    path = source.with_name(f"{quantizer}.onnx")
    python = peers if quantizer in ELSEWHERE else sys.executable
    worker = Path(__file__).with_name("int8_quantizers.py")
    ended = subprocess.run([python, worker, quantizer, source, batches, path], capture_output=True, text=True)
    if ended.returncode:
        return None, f"failed ({ended.returncode}): {ended.stderr.strip().rpartition(chr(10))[2][:120]}"
    return path, ended.stdout.splitlines()[-1]


def int8_share(path):
    nodes = [node for node in unpack(graph.load(path)).graph if node.op_type in layers.PRODUCTS]
    sources = {node: [operand(node, index).producer() for index in (0, 1)] for node in nodes}
    in_int8 = [
        node for node in nodes if all(made and made.op_type == "DequantizeLinear" for made in sources[node])
    ]
    return sum(map(layers.macs, in_int8)) / sum(map(layers.macs, nodes))


def builds(path):
    with device.connect(load_target("rtx")) as builder:
        try:
            builder.build_engine(path, path.with_suffix(".engine"))
        except EdgepruneError:
            return False
    return True


def compare(name, options, folder):
    subject = models.prepare(f"timm:{name}", options.data, input_size=(SIZES[name],) * 2)
    train, val = subject.dataset.train, subject.dataset.val
    val = val.sample(options.images, 0) if options.images else val
    example = train.batch([0]).inputs
    source = folder / "fp32.onnx"
    model, _ = graph.simplify(graph.export(subject.model, [torch.from_numpy(example[0])], 17), example)
    graph.save(model, source, load_target("cpu"))
    batches = write_batches(train, options.calibration, folder / "batches")
    made = {"fp32": (source, "")}
    made |= {tool: quantized(tool, source, batches, options.peers) for tool in options.quantizers}
    on_cpu = {tool: path for tool, (path, _) in made.items() if path and tool not in FOR_TENSORRT}
    with device.connect(load_target("cpu")) as cpu:
        timed = harness.measure(on_cpu, cpu, seconds=options.seconds)
        for tool, (path, cost) in made.items():
            if tool in on_cpu:
                with cpu.open(path) as session:
                    top1 = tasks.evaluate(session.run, val, "classification").value
                ms = timed[tool].latency.p50_ms
                result = f"{top1:6.2f}  {ms:6.2f} ms, {timed['fp32'].latency.p50_ms / ms:.2f}x"
            elif path:
                top1 = tasks.evaluate(graph.Runner(graph.load(path)), val, "classification").value
                result = f"{top1:6.2f}  simulated, {int8_share(path):.0%} INT8, builds: {builds(path)}"
            print(f"{name:31}{tool:20}{result if path else '':46}{cost}", flush=True)
    if options.memory:
        more = write_batches(train, 10 * options.calibration, folder / "more")
        print(f"{name:31}{'edgeprune-cpu, 10x the images':66}{quantized(FOR_CPU[0], source, more, None)[1]}")


def main():
    everyone = (*FOR_CPU, *FOR_TENSORRT)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--data", required=True)
    parser.add_argument("--peers")
    parser.add_argument("--models", nargs="+", choices=SIZES, default=SIZES)
    parser.add_argument("--quantizers", nargs="+", choices=everyone, default=everyone)
    parser.add_argument("--calibration", type=int, default=200, help="images")
    parser.add_argument("--images", type=int, help="to score on; all of val by default")
    parser.add_argument("--seconds", type=float, default=20, help="of timing for each model")
    parser.add_argument("--memory", action="store_true")
    options = parser.parse_args()
    print(f"{'model':31}{'quantizer':20}{' top-1':46}quantizing")
    for name in options.models:
        with tempfile.TemporaryDirectory() as folder:
            compare(name, options, Path(folder))


if __name__ == "__main__":
    main()

"""Three models for every NVIDIA target: is the file within its opset and operators, and does TensorRT-RTX build it?

    python benchmarks/nvidia_targets.py IMAGENETTE

Targets that differ only in name or board get the same file, so each distinct kind is built once. Boards that
also run an older JetPack are tried with that TensorRT too.
"""

import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import onnx

from edgeprune import device, models
from edgeprune.cache import Cache
from edgeprune.clock import Deadline, Stopwatch
from edgeprune.deploy.deployer import Deployer
from edgeprune.recipe import Recipe
from edgeprune.target import load_target, targets
from edgeprune.training.loop import Length

SIZES = {"resnet18.a1_in1k": 160, "mobilenetv3_large_100.ra_in1k": 160, "deit_tiny_patch16_224.fb_in1k": 224}
OLDER = {"jetson-xavier-nx": "8.2", "jetson-agx-orin": "8.6"}


def kinds():
    nvidia = [target for target in targets() if target.runtime != "onnxruntime"]
    for name, version in OLDER.items():
        nvidia.append(
            load_target(name).model_copy(update={"name": f"{name} ({version})", "tensorrt_version": version})
        )
    found = defaultdict(list)
    for target in nvidia:
        found[target.release, target.opset, target.precisions, target.strongly_typed].append(target)
    return found.values()


def main(images, scratch):
    print(
        "| Model | Targets | Opset | Precision | Operators within the list | Engine MB |\n|---|---|---|---|---|---|"
    )
    for name, size in SIZES.items():
        subject = models.prepare(f"timm:{name}", images, input_size=(size, size))
        for alike in kinds():
            with device.connect(alike[0]) as place:
                recipe = Recipe(model=name, data=images, target=alike[0].name)
                deployer = Deployer(place, subject.dataset, recipe, scratch, Stopwatch(), Cache(None))
                compressed = deployer.quantize(
                    deployer.export(subject.model), "auto", Deadline(2), Length(0)
                ).compressed
                saved = onnx.load(deployer.save(compressed.model))
            # Weakly typed TensorRT is asked for FP16 by metadata, which TensorRT-RTX would rightly refuse.
            del saved.metadata_props[:]
            onnx.save(saved, path := scratch / "bare.onnx")
            with device.connect(load_target("rtx")) as rtx:
                rtx.build_engine(path, scratch / "model.engine")
            opset = next(entry.version for entry in saved.opset_import if not entry.domain)
            within = all(
                opset <= t.opset and all(t.allows(n.op_type) for n in saved.graph.node) for t in alike
            )
            names, megabytes = (
                ", ".join(t.name for t in alike),
                (scratch / "model.engine").stat().st_size / 1e6,
            )
            print(
                f"| {name} | {names} | {opset} | {compressed.precision} | {within} | {megabytes:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1], Path(folder))

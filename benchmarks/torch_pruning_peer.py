"""The tuned peer, for frontier.py: MODEL DATA SIZE WORKING_SIZE RATIO RATE SECONDS OUT.onnx.

Torch-Pruning (Taylor, isomorphic, widths rounded to 16), bf16 AdamW with warm-up and cosine decay, then ONNX
Runtime's INT8. It gets edgeprune's data loader, augmentation and allocator settings, and spends none of its
time on scoring. With a rate of 0 it does not train, which suits an unpruned model at a lower resolution.
"""

import math
import sys
import time
from pathlib import Path

STARTED = time.monotonic()
BATCH, FINISHING_SECONDS = 32, 6


def dense_model(spec, data, size):
    """The plain nn.Module that edgeprune starts from, its last layer, and its data."""
    import nets
    import timm
    import torch

    from edgeprune import models
    from edgeprune.network.layers import layer_name, layers_of

    subject = models.prepare(spec, data, input_size=(size, size))
    weights, head = subject.model.state_dict(), layer_name(layers_of(subject.model)[-1])
    if spec.startswith("timm:"):
        model = timm.create_model(spec.removeprefix("timm:"), num_classes=len(weights[f"{head}.weight"]))
    else:  # A folder that `edgeprune train` made from it.
        model = nets.resnet20()
    missing = model.load_state_dict(weights, strict=False).missing_keys
    assert all(name.endswith("num_batches_tracked") for name in missing), missing
    return model.to(memory_format=torch.channels_last), model.get_submodule(head), subject.dataset


def pruned(core, head, dataset, size, working_size, ratio):
    """The model, and an endless stream of its training losses."""
    import numpy as np
    import torch
    import torch_pruning
    from torch.nn.functional import cross_entropy

    from edgeprune.recover.hardware import autocast, best_device, to_tensors
    from edgeprune.recover.views import Views

    torch.manual_seed(0)
    if hasattr(core, "set_input_size"):
        core.set_input_size((working_size, working_size))
    shrink = torch.nn.Upsample(working_size, mode="bilinear")
    model = (core if working_size == size else torch.nn.Sequential(shrink, core)).to(best_device())
    random = np.random.default_rng(0)

    def losses():
        while True:
            for rows in np.array_split(random.permutation(len(dataset.train)), len(dataset.train) // BATCH):
                inputs, labels = dataset.train.batch(rows)
                with autocast():
                    scores = model(Views(True, True).draw(random, 1).picture(to_tensors(inputs)[0]))
                yield cross_entropy(scores.float(), torch.from_numpy(labels).to(best_device()))

    stream = losses()
    if ratio:
        attentions = [module for module in model.modules() if hasattr(module, "qkv")]
        pruner = torch_pruning.pruner.BasePruner(
            model.eval(),
            torch.zeros(1, 3, size, size, device=best_device()),
            torch_pruning.importance.GroupTaylorImportance(),
            pruning_ratio=ratio,
            global_pruning=True,
            isomorphic=True,
            round_to=16,
            # timm's attention has its widths written into it, so a transformer loses hidden units of its MLPs.
            ignored_layers=[head, *(layer for one in attentions for layer in (one.qkv, one.proj))],
        )
        for _ in range(10):
            next(stream).backward()
        pruner.step()
    return model.to(memory_format=torch.channels_last), stream


def train(model, stream, rate, progress):
    """`progress` gives the share that is done, from the number of steps. Gives that number."""
    import torch

    optimizer, steps = torch.optim.AdamW(model.train().parameters(), rate, weight_decay=0.05, fused=True), 0
    while rate and (done := progress(steps)) < 1:
        optimizer.param_groups[0]["lr"] = rate * min(done / 0.05, (1 + math.cos(math.pi * done)) / 2)
        optimizer.zero_grad()
        next(stream).backward()
        optimizer.step()
        steps += 1
    model.eval()
    return steps


def main(spec, data, size, working_size, ratio, rate, seconds, out):
    import torch
    from common import ort_int8

    from edgeprune.recover.hardware import reuse_freed_memory

    reuse_freed_memory()
    core, head, dataset = dense_model(spec, data, size)
    model, stream = pruned(core, head, dataset, size, working_size, ratio)
    begun, deadline = time.monotonic(), STARTED + seconds - FINISHING_SECONDS
    steps = train(model, stream, rate, lambda _: (time.monotonic() - begun) / (deadline - begun))
    plain, example = out.with_suffix(".fp32.onnx"), torch.zeros(1, 3, size, size)
    torch.onnx.export(model.cpu(), (example,), plain, dynamo=False, opset_version=17, input_names=["input"])
    ort_int8(plain, dataset.train, out)
    print(f"the peer took {time.monotonic() - STARTED:.0f} s, for {steps} steps")


if __name__ == "__main__":
    kinds = (str, str, int, int, float, float, float, Path)
    main(*(kind(word) for kind, word in zip(kinds, sys.argv[1:], strict=True)))

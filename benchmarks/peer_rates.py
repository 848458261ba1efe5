"""The peer's top-1 before quantizing, at each learning rate: MODEL DATA SIZE SETTING...

A setting is WORKING_SIZE:RATIO:STEPS:RATE,RATE,... With the number of steps that torch_pruning_peer.py reports on a
CPU, a GPU shows in seconds which rate is best for that build.
"""

import copy
import sys

import torch
from torch_pruning_peer import dense_model, pruned, train

from edgeprune import tasks
from edgeprune.recover.hardware import autocast, to_tensors


def top1(dense, dataset, size, working_size, ratio, steps, rate):
    model, stream = pruned(*copy.deepcopy(dense), dataset, size, working_size, ratio)
    train(model, stream, rate, lambda step: step / steps)

    @torch.no_grad()
    def run(inputs):
        with autocast():
            return [model(*to_tensors(inputs)).float().cpu().numpy()]

    return tasks.evaluate(run, dataset.val, dataset.task).value


def main(spec, data, size, *settings):
    *dense, dataset = dense_model(spec, data, int(size))
    for working_size, ratio, steps, rates in (setting.split(":") for setting in settings):
        for rate in rates.split(","):
            score = top1(dense, dataset, int(size), int(working_size), float(ratio), int(steps), float(rate))
            print(f"{spec} {working_size}:{ratio}:{rate} {score:.2f}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])

"""One job of frontier.py: STAGE WORKLOAD DATA_ROOT RESULT.json SECONDS ARGUMENT.

torch is imported inside the jobs, so that the peer's clock counts it, as that of `edgeprune build` does.
"""

import copy
import itertools
import json
import shutil
import sys
import time
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from frontier_workloads import MAX_DROP, WORKLOADS

STARTED = time.monotonic()
TRIAL_SAMPLES = 2000
EXPORTING_SECONDS = 5  # All that the peer is charged for writing and quantizing its files.


class Task:
    """A workload's model and data, and its folder in OUT."""

    def __init__(self, name, data_root, result):
        self.workload, self.folder, self.result = WORKLOADS[name], result.parent, result
        self.images, self.weights = data_root / self.workload.data, result.with_name("weights.pt")

    @cached_property
    def preprocess(self):
        from edgeprune.data.preprocess import read_preprocess

        return read_preprocess(self.folder)

    @cached_property
    def dataset(self):
        from edgeprune import data

        return data.open_for_model(self.images, self.folder, [(1, 3, *self.preprocess.image.size)])

    @cached_property
    def feed(self):
        if self.preprocess.boxes:
            from plain_detection import Mosaics

            return Mosaics(self.dataset.train, self.workload.batch)
        from plain_training import Crops

        return Crops(self.images / "train", self.preprocess, self.workload.batch, self.workload.least_area)

    def dense(self):
        import nets
        import timm
        import torch

        from edgeprune.data.labels import imagenet_ids

        if self.workload.baseline:
            model = getattr(nets, self.workload.model)()
            model.load_state_dict(torch.load(self.weights))
            return model
        model = timm.create_model(self.workload.model.removeprefix("timm:"), pretrained=True)
        head, rows = model.get_classifier(), [imagenet_ids().index(name) for name in self.preprocess.classes]
        head.weight.data, head.bias.data = head.weight.data[rows], head.bias.data[rows]
        head.out_features = len(rows)
        return model

    def shrunk(self, size):
        from torch_pruning_peer import at_size

        return at_size(self.dense(), self.workload.size, size)

    def pruned(self, rung):
        from torch_pruning_peer import prune

        size, ratio = self.workload.rungs[rung]
        model = self.shrunk(size)
        if ratio:
            prune(model, self.feed, self.workload.size, ratio, self.workload.round_to)
        return model

    def scored(self, paths):
        from common import accuracy

        return {path.name: accuracy(path, self.dataset) for path in paths}

    def exported(self, model):
        from peer_files import write_forms

        return write_forms(model, self.dataset, self.workload.forms, self.result.with_suffix(""))


def baselines(task, seconds, _):
    import nets
    import torch
    from plain_training import score, train

    from edgeprune import models

    workload, facts = task.workload, {}
    whole = {"crop_fraction": 1.0} if workload.baseline else {}
    subject = models.prepare(workload.spec, task.images, input_size=(workload.size,) * 2, **whole)
    (task.folder / "preprocess.json").write_text(subject.dataset.preprocess.model_dump_json())
    task.dataset = subject.dataset
    if workload.baseline and not task.weights.exists():
        torch.manual_seed(0)
        model, (epochs, rate) = getattr(nets, workload.model)(), workload.baseline
        facts["epochs"] = train(model, task.feed, rate, seconds, epochs)
        state = model.cpu().state_dict()
        torch.save({k: v.half().contiguous() if v.ndim > 1 else v for k, v in state.items()}, task.weights)
    found = score(task.dense(), task.dataset)
    return {"score": found.value, "metric": found.metric, **facts}


def rates(task, seconds, rung):
    import torch
    from plain_training import score, train

    pruned, trials = task.pruned(rung), []
    train(
        copy.deepcopy(pruned), task.feed, 0, seconds / 12
    )  # Or the first trial would pay for loading kernels.
    val = replace(task.dataset, val=task.dataset.val.sample(TRIAL_SAMPLES, 0))
    # A short training often does better with BatchNorm's statistics left alone, and then wants a lower rate.
    has_norms = any(isinstance(one, torch.nn.BatchNorm2d) for one in pruned.modules())
    for frozen, rate in itertools.product((False, True)[: 1 + has_norms], task.workload.rates):
        model, setting = copy.deepcopy(pruned), {"rate": rate / 10**frozen, "frozen_norms": frozen}
        epochs = train(model, task.feed, seconds=seconds, **setting)
        trials.append({**setting, "epochs": epochs, "score": score(model, val).value})
    return {**max(trials, key=lambda trial: trial["score"]), "rung": rung, "trials": trials}


def peer(task, seconds, rung):
    from plain_training import train

    # A deeper cut wants a higher rate: on ResNet-18 the best rose fourfold from a ratio of 0.1 to 0.5.
    tuned = json.loads((task.folder / "rates.json").read_text())
    rate = tuned["rate"] * 2 ** ((rung - tuned["rung"]) / 3)
    model, feed = task.pruned(rung), task.feed
    left = STARTED + seconds - EXPORTING_SECONDS - time.monotonic()
    epochs = train(model, feed, rate, left, frozen_norms=tuned["frozen_norms"])
    paths = task.exported(model)
    facts = {"seconds": round(time.monotonic() - STARTED, 1), "training_seconds": round(left, 1)}
    return {"scores": task.scored(paths), **facts, "epochs": epochs, "rate": rate}


def untrained(task, _, size):
    paths = task.exported(task.shrunk(size))
    return {"seconds": round(time.monotonic() - STARTED, 1), "scores": task.scored(paths)}


def ours(task, seconds, _):
    from common import edgeprune

    from edgeprune.data.preprocess import read_preprocess
    from edgeprune.records import read_report

    workload, out = task.workload, task.folder / "build"
    shutil.rmtree(out, ignore_errors=True)
    words = ["--model", workload.spec, "--data", task.images, "--input-size", workload.size, "--out", out]
    if workload.baseline:
        words += ["--weights", task.weights, "--preprocess", task.folder / "preprocess.json"]
    words += ["--target", "cpu", "--max-drop", MAX_DROP, "--time-budget", f"{seconds:g}s", *workload.options]
    code, wall_seconds, _ = edgeprune("build", *words)
    report = read_report(out)
    if read_preprocess(out).image != task.preprocess.image:
        sys.exit("The build prepares images in another way than the peer does, so they cannot be compared.")
    speedup = report.final.speedups.get("quantized baseline")
    shutil.copy(out / "report.json", task.folder / "ours-report.json")
    return {
        "scores": task.scored([Path(shutil.copy(out / "model.onnx", task.folder / "ours.onnx"))]),
        "seconds": round(wall_seconds, 1),
        "exit": code,
        "over_quantized": speedup and speedup.times,
        "its_dense_score": report.baseline.accuracy.value,
    }


def main(stage, name, data_root, result, seconds, argument):
    job = {one.__name__: one for one in (baselines, rates, peer, untrained, ours)}[stage]
    facts = job(Task(name, Path(data_root), Path(result)), float(seconds), int(argument))
    partial = Path(result).with_suffix(".partial")
    partial.write_text(json.dumps(facts))
    partial.replace(result)


if __name__ == "__main__":
    main(*sys.argv[1:])

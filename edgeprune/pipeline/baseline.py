"""Trains a baseline on labels alone."""

import math
from functools import partial
from pathlib import Path

import torch

from edgeprune import models, network, progress, tasks
from edgeprune.data import Split, write_preprocess
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.pipeline.clock import Clock
from edgeprune.recipe import Training
from edgeprune.recover.hardware import batch_size_for, reuse_freed_memory, runner
from edgeprune.recover.objective import Lesson
from edgeprune.recover.rate import best_rate
from edgeprune.recover.training import Length, fit
from edgeprune.recover.views import Views
from edgeprune.tasks.losses import label_loss

DEFAULT_EPOCHS = 10


def train_baseline(job: Training, subject: models.Subject, folder: Path, clock: Clock) -> tasks.Score:
    net, dataset = subject.model, subject.dataset
    if not isinstance(net, Network):
        raise InputError("An ONNX model cannot be trained. Give --model its PyTorch form.")
    if not dataset.train.labelled:
        raise InputError("Training needs labels. Give --data class folders, masks, or an .npz with 'y'.")
    for note in (*subject.notes, *dataset.notes):
        progress.say(note)
    reuse_freed_memory()
    movable = dataset.train.images and dataset.task != "regression"
    lesson = Lesson(dataset.task, dataset.train, Views(movable, movable and job.mirror), batch_size_for(net))

    def left() -> Length:
        epochs = job.epochs if job.epochs is not None else math.inf if job.time_budget else DEFAULT_EPOCHS
        scoring_share = 0.02 + 0.05 * len(dataset.val) / len(dataset.train)
        return Length(
            max((job.time_budget or math.inf) * (1 - min(scoring_share, 0.2)) - clock.elapsed - 1, 0), epochs
        )

    if min(left()) > 0:
        judged = dataset.train.sample(8 * lesson.batch_size, job.seed)
        rate = best_rate(net, lesson, left(), partial(_loss_on, judged, lesson), job.seed)
        net = fit(net, lesson, left(), rate, job.seed)
    network.save(net, folder / "model")
    with torch.no_grad():
        write_preprocess(
            folder,
            dataset,
            lambda arrays: [x.numpy() for x in network.flatten(net(*map(torch.tensor, arrays)))],
        )
    return tasks.evaluate(runner(net), dataset.val, dataset.task)


def _loss_on(split: Split, lesson: Lesson, net: Network) -> float:
    run, total = runner(net), 0.0
    for inputs, labels in split.batches(lesson.batch_size):
        loss = label_loss(lesson.task, list(map(torch.tensor, run(inputs))), torch.tensor(labels))
        total += float(loss.nan_to_num(math.inf))
    return total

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
from edgeprune.recover.hardware import batch_size_for, reuse_freed_memory, runner, sample_batches
from edgeprune.recover.objective import Lesson
from edgeprune.recover.rate import best_rate
from edgeprune.recover.recalibrate import recalibrate
from edgeprune.recover.training import Length, fit
from edgeprune.recover.views import Views
from edgeprune.tasks.losses import label_loss

DEFAULT_EPOCHS = 10
JUDGING_BATCHES, SETTLING_BATCHES = 4, 16


@torch.random.fork_rng(devices=[])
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
        judged = dataset.train.sample(JUDGING_BATCHES * lesson.batch_size, job.seed)
        rate = best_rate(net, lesson, left(), partial(_loss_on, judged, lesson), job.seed)
        net = _settled(
            fit(net, lesson, left(), rate, job.seed),
            dataset.train.sample(SETTLING_BATCHES * lesson.batch_size, job.seed),
            lesson,
        )
    network.save(net, folder / "model")
    with torch.no_grad():
        write_preprocess(
            folder,
            dataset,
            lambda arrays: [x.numpy() for x in network.flatten(net(*map(torch.tensor, arrays)))],
        )
    return tasks.evaluate(runner(net), dataset.val, dataset.task)


def _settled(net: Network, split: Split, lesson: Lesson) -> Network:
    """After a short training, BatchNorm's running averages still lag far behind the weights."""
    return recalibrate(net, sample_batches(split, lesson.batch_size))


def _loss_on(split: Split, lesson: Lesson, net: Network) -> float:
    run, total = runner(_settled(net, split, lesson)), 0.0
    for inputs, labels in split.batches(lesson.batch_size):
        loss = label_loss(lesson.task, list(map(torch.tensor, run(inputs))), torch.tensor(labels))
        total += float(loss.nan_to_num(math.inf))
    return total

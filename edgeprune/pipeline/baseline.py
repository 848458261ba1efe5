"""Trains a baseline on labels alone."""

import math
from pathlib import Path

import torch

from edgeprune import models, network, progress, tasks
from edgeprune.data import write_preprocess
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.pipeline.clock import Clock
from edgeprune.recipe import Training
from edgeprune.recover.hardware import batch_size_for, reuse_freed_memory, runner
from edgeprune.recover.objective import Lesson
from edgeprune.recover.training import Length, fit
from edgeprune.recover.views import Views
from edgeprune.tasks.losses import label_loss

DEFAULT_EPOCHS = 10
RATES = (0.004, 0.016, 0.064)  # From one that spares pretrained weights to one that suits random ones.
TRIAL_STEPS, TRIAL_SHARE = 60, 0.05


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
        rate = _best_rate(net, lesson, left(), job.seed)
        net = fit(net, lesson, left(), rate, job.seed)
    network.save(net, folder / "model")
    with torch.no_grad():
        write_preprocess(
            folder,
            dataset,
            lambda arrays: [x.numpy() for x in network.flatten(net(*map(torch.tensor, arrays)))],
        )
    return tasks.evaluate(runner(net), dataset.val, dataset.task)


def _best_rate(net: Network, lesson: Lesson, length: Length, seed: int) -> float:
    """A short training at each rate, scored on other samples of the training data."""
    rest, judged = lesson.split.partition(min(len(lesson.split) // 4 + 1, 8 * lesson.batch_size), seed)
    sample = rest.sample(TRIAL_STEPS * lesson.batch_size, seed) if len(rest) > 1 else judged
    trial = Length(length.seconds * TRIAL_SHARE, 1)

    def loss(rate: float) -> float:
        run = runner(fit(net, lesson._replace(split=sample), trial, rate, seed))
        pairs = (
            (list(map(torch.tensor, run(inputs))), torch.tensor(labels))
            for inputs, labels in judged.batches(lesson.batch_size)
        )
        return sum(float(label_loss(lesson.task, *pair).nan_to_num(math.inf)) for pair in pairs)

    return min(RATES, key=loss)

"""Trains a baseline on labels alone."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from edgeprune import models, network, progress, tasks
from edgeprune.cache import Entry, Shelf
from edgeprune.data import Split, write_preprocess
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.network.store import described, deserialized, serialized
from edgeprune.pipeline.clock import Clock
from edgeprune.pipeline.keeping import model_key, settings_key, shelf_for
from edgeprune.recipe import Training
from edgeprune.recover.hardware import batch_size_for, reuse_freed_memory, runner, sample_batches
from edgeprune.recover.objective import Lesson
from edgeprune.recover.rate import best_rate
from edgeprune.recover.recalibrate import recalibrate
from edgeprune.recover.training import Checkpoint, Length, fit
from edgeprune.recover.views import Views
from edgeprune.tasks.losses import label_loss, trains_on_labels

DEFAULT_EPOCHS = 10
_TRAINING = "training"
JUDGING_BATCHES, SETTLING_BATCHES = 4, 16


@torch.random.fork_rng(devices=[])
def train_baseline(job: Training, subject: models.Subject, folder: Path, clock: Clock) -> tasks.Score:
    net, dataset = subject.model, subject.dataset
    if not isinstance(net, Network):
        raise InputError("An ONNX model cannot be trained. Give --model its PyTorch form.")
    if not trains_on_labels(dataset.task):
        raise InputError(
            "A detector is trained by its own code, and labels for a --metric need a --loss too."
        )
    if not dataset.train.labelled:
        raise InputError("Training needs labels. Give --data class folders, masks, or an .npz with 'y'.")
    for note in (*subject.notes, *dataset.notes):
        progress.say(note)
    reuse_freed_memory()
    movable = dataset.train.images and dataset.task.kind != "regression"
    lesson = Lesson(dataset.task, dataset.train, Views(movable, movable and job.mirror), batch_size_for(net))

    def left() -> Length:
        epochs = job.epochs if job.epochs is not None else math.inf if job.time_budget else DEFAULT_EPOCHS
        scoring_share = 0.02 + 0.05 * len(dataset.val) / len(dataset.train)
        return Length(
            max((job.time_budget or math.inf) * (1 - min(scoring_share, 0.2)) - clock.elapsed - 1, 0), epochs
        )

    if min(left()) > 0:
        shelf = shelf_for(dataset).within(model_key(net), settings_key(job))
        settling = dataset.train.sample(SETTLING_BATCHES * lesson.batch_size, job.seed)
        net = _settled(_trained(net, lesson, left, job.seed, shelf), settling, lesson)
    network.save(net, folder / "model")
    with torch.no_grad():
        write_preprocess(
            folder,
            dataset,
            lambda arrays: [x.numpy() for x in network.flatten(net(*map(torch.tensor, arrays)))],
        )
    return tasks.evaluate(runner(net), dataset.val, dataset.task)


def _trained(net: Network, lesson: Lesson, left: Callable[[], Length], seed: int, shelf: Shelf) -> Network:
    def keep(checkpoint: Checkpoint) -> None:
        shelf.put(_TRAINING, Entry([described(checkpoint.net), *checkpoint[1:]], serialized(checkpoint.net)))

    if entry := shelf.get(_TRAINING):
        progress.say("Carrying on from an earlier run.")
        graph, (seconds, epochs), rate = entry.facts
        net, length = deserialized(graph, entry.blob), Length(min(seconds, left().seconds), epochs)
    else:
        judged = lesson.split.sample(JUDGING_BATCHES * lesson.batch_size, seed)
        rate, length = best_rate(net, lesson, left(), partial(_loss_on, judged, lesson), seed), left()
    net = fit(net, lesson, length, rate, seed, keep=keep)
    shelf.drop(_TRAINING)
    return net


def _settled(net: Network, split: Split, lesson: Lesson) -> Network:
    """After a short training, BatchNorm's running averages still lag far behind the weights."""
    return recalibrate(net, sample_batches(split, lesson.batch_size))


def _loss_on(split: Split, lesson: Lesson, net: Network) -> float:
    run, total = runner(_settled(net, split, lesson)), 0.0
    for inputs, labels in split.batches(lesson.batch_size):
        loss = label_loss(lesson.task, list(map(torch.tensor, run(inputs))), torch.tensor(labels))
        total += float(loss.nan_to_num(math.inf))
    return total

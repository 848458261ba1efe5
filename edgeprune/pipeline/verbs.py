"""`build`, `train` and `load`. Quick refusals come first: torch is imported only once they have passed."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from edgeprune import models
from edgeprune.clock import Stopwatch
from edgeprune.data.unlabelled import with_unlabelled
from edgeprune.device import connect
from edgeprune.errors import InputError
from edgeprune.files import validated, write_json, write_text
from edgeprune.models.spec import parse
from edgeprune.output import output_folder
from edgeprune.pipeline import launch
from edgeprune.plan import read_plan
from edgeprune.recipe import Job, Keys, Source, Training, load_recipe
from edgeprune.records import FILE_NAME, Report
from edgeprune.report import page
from edgeprune.report.build import build_page
from edgeprune.target import check_precision, load_target
from edgeprune.tasks import Score

if TYPE_CHECKING:
    from edgeprune.network import Network


def build(recipe: Keys = None, **options: Any) -> Report:
    """Prune, fine-tune, quantize and measure a model. The options are those of the command, over the recipe's.

    `model` may also be an nn.Module, and `data` a DataLoader, a Dataset, arrays, or a (train, val[, test]) tuple of them.
    A missed goal raises nothing: `Report.passed` is False.
    """
    stopwatch = Stopwatch()
    asked = load_recipe(recipe, options)
    target, plan = load_target(asked.target), read_plan(Path(asked.plan).expanduser()) if asked.plan else None
    if launch.helps(asked.distributed):
        return launch.run(asked, prepare(asked).dataset, None)
    with (
        output_folder(asked.out, "build", (asked.model, asked.weights, asked.data, asked.unlabelled)) as out,
        connect(target, asked.host) as device,
    ):
        stopwatch.paused = lambda: device.engine_seconds
        check_precision(device.target, asked.precision)
        with stopwatch.step("load"):
            subject = prepare(asked)
            from edgeprune.pipeline.build import run
            from edgeprune.report.previews import previews

        def lead() -> Report:
            report = run(asked, plan, subject, device, out, stopwatch)
            shown = previews(subject.dataset, out.staged) if asked.previews else []
            report.folder = out.destination(report.passed)
            write_json(out.staged / FILE_NAME, report)
            write_text(out.staged / page.FILE_NAME, build_page(report, shown))
            out.publish(report.passed)
            return report

        return launch.run(asked, subject.dataset, lead)


def train(**options: Any) -> Score:
    """Fit a baseline, from scratch or from pretrained weights, and score it on val."""
    stopwatch = Stopwatch()
    asked = validated(
        Training, {key: value for key, value in options.items() if value is not None}, "Options"
    )
    if launch.helps(asked.distributed):
        return launch.run(asked, prepare(asked, new_head=True).dataset, None)
    with output_folder(asked.out, "training", (asked.model, asked.weights, asked.data)) as out:
        subject = prepare(asked, new_head=True)
        from edgeprune.pipeline.baseline import train_baseline

        def lead() -> Score:
            score = train_baseline(asked, subject, out.staged, stopwatch)
            out.publish()
            return score

        return launch.run(asked, subject.dataset, lead)


def load(folder: str | os.PathLike[str]) -> "Network":
    """The float model of a folder written by build or train, as a trainable nn.Module in evaluation mode."""
    if not Path(folder).expanduser().is_dir():
        raise InputError(f"There is no folder {folder}. Give the --out of a build or a training.")
    from edgeprune import network

    return network.in_own_layout(network.load(parse(Path(folder), None, False).source))


def prepare(job: Job, new_head: bool = False) -> models.Subject:
    # Read when torch loads. OpenMP's default spin makes training tens of times slower once a core is busy.
    os.environ.setdefault("GOMP_SPINCOUNT", "5000")
    settings = {key: getattr(job, key) for key in Source.model_fields}
    subject = models.prepare(**settings, batch_size=getattr(job, "batch_size", 1), new_head=new_head)
    if not new_head:  # A training fits the model to whatever it is given, and records that.
        from edgeprune.pipeline.agreement import check_agreement

        check_agreement(subject)
    if folder := getattr(job, "unlabelled", None):
        return replace(subject, dataset=with_unlabelled(subject.dataset, Path(folder).expanduser()))
    return subject

"""A study, top to bottom: check, run every seed, measure, conclude."""

import shlex
from pathlib import Path

from edgeprune import models, progress, provenance, quantize
from edgeprune.clock import Stopwatch
from edgeprune.device import Device
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.pipeline.checks import check_request
from edgeprune.recipe import Recipe
from edgeprune.studies import sweeps
from edgeprune.studies.design import Design
from edgeprune.studies.findings import Findings
from edgeprune.studies.lab import Lab
from edgeprune.studies.lottery import lottery
from edgeprune.studies.order import order
from edgeprune.studies.results import DENSE, Study
from edgeprune.tasks.losses import trains_on_labels
from edgeprune.training.hardware import reuse_freed_memory

_ONE_SEED = {
    "order": order,
    "ratios": sweeps.ratios,
    "scope": sweeps.scope,
    "criteria": sweeps.criteria,
    "lottery": lottery,
}


def run(
    design: Design,
    recipe: Recipe,
    subject: models.Subject,
    device: Device,
    scratch: Path,
    stopwatch: Stopwatch,
) -> Study:
    reuse_freed_memory()
    lab = _checked_lab(design, recipe, subject, device, scratch, stopwatch)
    for seed in range(recipe.seed, recipe.seed + design.seeds):
        lab.begin(recipe.model_copy(update={"seed": seed}))
        _ONE_SEED[design.kind](lab)
    # Zeroed weights give no speed, and the criteria ask about accuracy alone.
    arms = lab.arms(timed=design.varies == "ratio" and design.kind != "criteria")
    findings, score = Findings(design, arms, lab.points), lab.scores[DENSE, 0][0]
    notes = [*subject.notes, *device.notes, *subject.dataset.notes, *lab.notes]
    return Study(
        design=design,
        target=device.target.name,
        metric=score.metric,
        samples=score.count,
        findings=findings.sentences,
        arms=arms,
        contrasts=findings.contrasts,
        recipe=provenance.settings(recipe),
        command=_command(design, recipe),
        seconds={**stopwatch.seconds, "total": stopwatch.elapsed},
        device=device.state().model_dump() if device.can_run else {},
        versions=provenance.versions(),
        notes=list(dict.fromkeys(notes)),
    )


def _checked_lab(
    design: Design,
    recipe: Recipe,
    subject: models.Subject,
    device: Device,
    scratch: Path,
    stopwatch: Stopwatch,
) -> Lab:
    if not isinstance(subject.model, Network):
        raise InputError("A study prunes, and an ONNX file cannot be pruned. Give --model its PyTorch form.")
    if design.kind == "lottery" and not (
        subject.dataset.train.labelled and trains_on_labels(subject.dataset.task)
    ):
        raise InputError(
            "The lottery study trains from scratch, which needs labels and a loss for them. Give such --data."
        )
    check_request(recipe, subject.model, device.target)
    for note in (*subject.notes, *device.notes, *subject.dataset.notes):
        progress.say(note)
    lab = Lab(design, recipe, subject.model, subject.dataset, device, scratch, stopwatch)
    quantize.check_keep_float(lab.plain, recipe.keep_float)
    if design.kind != "lottery":
        lab.evaluator.check_baseline()
    return lab


def _command(design: Design, recipe: Recipe) -> str:
    words = ["edgeprune", "study", design.kind, *shlex.split(provenance.command(recipe))[2:]]
    own = design.model_dump(exclude_defaults=True, exclude={"kind"})
    for key, value in (own | {design.varies: ",".join(map(str, design.levels))}).items():
        words += [f"--{key}", str(value)]
    return shlex.join(words)

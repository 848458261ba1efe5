"""A build, top to bottom: baseline, budget, prune, publish, verify, measure, report."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from edgeprune import graph, models, network, progress, provenance, quantize, tasks
from edgeprune.bundle.writing import add_to_build
from edgeprune.clock import Deadline, Stopwatch
from edgeprune.data import write_preprocess
from edgeprune.deploy.candidate import Candidate, Exported
from edgeprune.deploy.deployer import Deployer
from edgeprune.deploy.evaluator import Evaluator
from edgeprune.deploy.keys import cache_for, device_key, model_key
from edgeprune.device import Device
from edgeprune.dla.support import fallback_notes
from edgeprune.files import write_json
from edgeprune.network import Network
from edgeprune.output import OutputFolder
from edgeprune.pipeline import budget, checks, estimates
from edgeprune.pipeline.budget import Allowances
from edgeprune.pipeline.pruning import Pruning
from edgeprune.plan import FILE_NAME, Plan
from edgeprune.recipe import Recipe
from edgeprune.records import Report
from edgeprune.report import gathering
from edgeprune.training.hardware import reuse_freed_memory
from edgeprune.training.loop import Length


@torch.random.fork_rng(devices=[])
def run(
    recipe: Recipe,
    plan: Plan | None,
    subject: models.Subject,
    device: Device,
    out: OutputFolder,
    stopwatch: Stopwatch,
) -> Report:
    reuse_freed_memory()
    dense, dataset, notes = subject.model, subject.dataset, [*subject.notes, *device.notes]
    checks.check_request(recipe, dense, device.target)
    checks.check_plan(plan, dense, dataset)
    prunes = isinstance(dense, Network) and (bool(plan.steps) if plan else recipe.prunes)
    for note in (*notes, *dataset.notes):
        progress.say(note)

    # The dense model goes first, so that whatever the target refuses shows before any training.
    deployer = Deployer(device, dataset, recipe, out.scratch, stopwatch, cache_for(dataset))
    exported = deployer.export(dense)
    quantize.check_keep_float(exported.model, recipe.keep_float)
    graph.save(exported.model, out.staged / "baseline.onnx", device.target)
    device.check(out.staged / "baseline.onnx")
    for note in fallback_notes(exported.model, device.target):
        notes.append(note)
        progress.say(note)
    evaluator = Evaluator(deployer, exported.model)
    seconds_per_sample = evaluator.check_baseline()

    seconds = math.inf if plan else recipe.time_budget or math.inf
    if prunes and not plan and recipe.time_budget is recipe.epochs is None:
        seconds = budget.default_seconds(dataset, seconds_per_sample)
        notes.append(f"The time budget is {seconds // 60} min; a longer --time-budget gives a better model.")
        progress.say(notes[-1])
    allowances = Allowances.of(recipe, dataset, seconds, seconds_per_sample)
    samples = allowances.samples
    score = evaluator.score(exported.model, samples.verdict)
    progress.say(f"Baseline: {score.value:.1f} {score.metric} on {score.count:,} samples of val.")
    tasks.check_class_order(score, dataset)
    if prunes:
        checks.check_classes(recipe, dataset, score)
    quantized = _quantized_baseline(deployer, exported, plan, allowances, prunes)
    # What the report needs of the unpruned model is scored now, so that training can have all of the time left.
    drop = evaluator.drop(quantized.compressed.model, samples.few)
    basis = "" if device.answers_as_host else " (simulated)"
    progress.say(f"Unpruned in {quantized.compressed.precision.upper()}: a drop of {drop}{basis}.")
    gathering.test_result(evaluator, exported.model, samples, [])

    pruning, ranked, tried = None, list[Candidate](), list[Candidate]()
    if isinstance(dense, Network) and prunes:
        pruning = Pruning(dense, quantized, deployer, allowances, partial(_publish_trained, out))
        with stopwatch.step("prune"):
            if recipe.searches and not plan:
                ranked, tried = pruning.search(evaluator)
            else:
                ranked = [pruning.replay(plan) if plan else pruning.at_ratio()]

    # No engine is built from a candidate until it is published. The last candidate stands whatever its score.
    for candidate in _fallbacks(deployer, ranked, quantized, plan):
        _stage_files(out, subject, deployer, candidate, quantized)
        out.publish_unfinished()
        candidate, quantized = deployer.buildable(candidate), deployer.buildable(quantized)
        candidate = candidate if plan else deployer.at_fastest_precision(candidate)
        stages = gathering.stages(evaluator, samples, quantized, candidate)
        on_target = candidate.compressed.precision != "fp32"
        drop = evaluator.drop(candidate.compressed.model, samples.verdict, on_target=on_target)
        holds = not recipe.seeks_accuracy or drop.within(recipe.allowed_drop or 0)
        if holds and not (recipe.searches and candidate.student and checks.is_slower(stages[-1], stages[1])):
            break

    _stage_files(out, subject, deployer, candidate, quantized)
    notes += _stage_engine(out, deployer)
    notes += estimates.settle(deployer, dense, candidate, stages)
    report = gathering.report(evaluator, samples, dense, candidate, stages, tried, notes)
    report.checks = checks.verdict(recipe, report, subject.trained_here)
    if (elapsed := stopwatch.elapsed) > seconds + 1:
        report.notes.append(f"The build took {elapsed:.0f} s: its fixed steps did not fit the time budget.")
    # A busy machine may be to blame for a miss, so the same command should search again.
    if pruning and not report.passed:
        pruning.search_cache().drop()
    return report


def _quantized_baseline(
    deployer: Deployer, exported: Exported, plan: Plan | None, allowances: Allowances, prunes: bool
) -> Candidate:
    if plan:
        return deployer.repeat(exported, plan.baseline_quantization if prunes else plan.quantization)
    recipe, device = deployer.recipe, deployer.device
    qat = Length(0) if prunes else allowances.qat(recipe.epochs, deployer.stopwatch.elapsed)
    settings = recipe.precision, recipe.keep_float, recipe.allowed_drop, recipe.seed, prunes or recipe.epochs
    key = model_key(exported.model), device_key(device), repr(settings), allowances.seconds
    deadline = Deadline(allowances.quantizing_seconds())
    make = partial(deployer.quantize, exported, recipe.precision, deadline, qat, device.times_quickly)
    return deployer.cache.within(*key).call(Candidate, make)


def _fallbacks(
    deployer: Deployer, ranked: list[Candidate], quantized: Candidate, plan: Plan | None
) -> Iterator[Candidate]:
    """Yield the models to try in turn: the pruned ones, then for a search the quantized baseline, then float."""
    recipe = deployer.recipe
    yield from ranked
    if not ranked or (recipe.searches and not plan):
        yield quantized
    if recipe.seeks_accuracy and recipe.precision == "auto" and not plan:
        for precision in ("fp16", "fp32"):
            if precision in deployer.target.precisions and precision != quantized.compressed.precision:
                yield deployer.quantize(quantized.exported, precision, Deadline(), Length(0))


def _publish_trained(out: OutputFolder, net: Network) -> None:
    network.save(net, out.staged / "pruned")
    out.publish_unfinished()


def _stage_files(
    out: OutputFolder, subject: models.Subject, deployer: Deployer, candidate: Candidate, quantized: Candidate
) -> None:
    graph.save(candidate.compressed.model, out.staged / "model.onnx", deployer.target)
    write_preprocess(out.staged, subject.dataset, graph.Runner(candidate.compressed.model))
    if isinstance(subject.model, Network):
        network.save(candidate.student.net if candidate.student else subject.model, out.staged / "pruned")
    plan = Plan(
        recipe=provenance.settings(deployer.recipe),
        model_digest=model_key(subject.model),
        train_samples=len(subject.dataset.train),
        steps=candidate.student.steps if candidate.student else (),
        quantization=candidate.quantization,
        baseline_quantization=quantized.quantization,
    )
    write_json(out.staged / FILE_NAME, plan)


def _stage_engine(out: OutputFolder, deployer: Deployer) -> Iterator[str]:
    """Add the engine, or where the target is not connected a bundle that builds it, and yield notes."""
    device, path, batch_size = deployer.device, out.staged / "model.onnx", deployer.recipe.batch_size
    if device.can_build:
        device.build_engine(path, out.staged / "model.engine", batch_size)
    elif parser := device.check(path):
        yield f"{parser} parses model.onnx."
    if not device.can_run:
        yield add_to_build(out.staged, device.target, batch_size)

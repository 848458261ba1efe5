"""What a build refuses before it trains, and whether its result met the goal."""

import math
from collections.abc import Iterator

import onnx

from edgeprune import tasks
from edgeprune.data import Dataset
from edgeprune.data.labels import missing_classes
from edgeprune.data.wording import listing
from edgeprune.deploy.keys import model_key
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.plan import Plan
from edgeprune.prune.analysis import WidthLimits
from edgeprune.prune.importance import norm_scales
from edgeprune.recipe import Recipe
from edgeprune.records import GoalCheck, Report, Stage
from edgeprune.target import Target

CLEARLY_SLOWER = 1.1  # Timings of one model differ by up to this much from one run to the next.


def check_request(recipe: Recipe, model: Network | onnx.ModelProto, target: Target) -> None:
    if recipe.sparsity == "2:4" and not target.sparsity:
        raise InputError(
            f"{target.name} has no 2:4 kernels, so that would cost accuracy and gain nothing. Use --ratio."
        )
    if isinstance(model, Network):
        WidthLimits.of(model, 1, recipe.exclude, recipe.cap)
        if recipe.importance == "bn":
            norm_scales(model)
    elif recipe.ratio or recipe.sparsity or recipe.speedup:
        raise InputError(
            "An ONNX file can be quantized but not pruned. Give --model its PyTorch form, or use --ratio 0."
        )


def check_plan(plan: Plan | None, model: Network | onnx.ModelProto, dataset: Dataset) -> None:
    if plan and plan.model_digest != model_key(model):
        raise InputError("The plan is for another model, or other weights. Give those, or leave out --plan.")
    if plan and plan.train_samples != len(dataset.train):
        raise InputError(
            f"The plan is for {plan.train_samples:,} training samples, and the data have {len(dataset.train):,}. "
            "Give the same data, or leave out --plan."
        )


def check_classes(recipe: Recipe, dataset: Dataset, baseline: tasks.Score) -> None:
    """Refuse data that lack some of the model's classes. Pruning would lose those, and no score would show it."""
    applies = dataset.val.labelled and baseline.by_class and not recipe.allow_missing_classes
    if applies and (missing := missing_classes(dataset, baseline.by_class)):
        raise InputError(
            f"The data have no samples of {len(missing)} of the model's {len(dataset.classes)} classes "
            f"({listing(missing)}), so pruning would lose them. Add samples of them, or give "
            "--allow-missing-classes if they do not matter."
        )


def is_slower(final: Stage, quantized: Stage) -> bool:
    return bool(final.latency and quantized.latency and final.latency.ms >= quantized.latency.ms)


def verdict(recipe: Recipe, report: Report) -> list[GoalCheck]:
    return [*_accuracy_checks(recipe, report), *_speed_checks(recipe, report.stages[1], report.final)]


def _accuracy_checks(recipe: Recipe, report: Report) -> Iterator[GoalCheck]:
    if (allowed := recipe.allowed_drop) is None or (drop := report.final.drop) is None:
        return
    detail = f"{report.final.accuracy.metric} drops by {drop} on val, with {allowed:g} allowed."
    if not (passed := drop.points <= allowed + 1e-9):
        quantizing = (unpruned := report.stages[1].drop) and unpruned.points > allowed
        remedy = "a wider --precision" if quantizing else "more training or a milder goal"
        detail += f" Try {remedy}, or accept this model with --max-drop {math.ceil(drop.points * 10) / 10:g}."
    yield GoalCheck(name="accuracy", passed=passed, detail=detail)
    if lost := listing(one.name for one in report.classes if one.abandoned):
        detail = f"These classes lose over half of their score: {lost}. Add samples of them, or prune less."
        yield GoalCheck(name="classes", passed=False, detail=detail)


def _speed_checks(recipe: Recipe, quantized: Stage, final: Stage) -> list[GoalCheck]:
    if final.latency is None or quantized.latency is None:
        return []
    speedup, ms = quantized.latency.ms / final.latency.ms, final.latency.ms
    if recipe.speedup is not None:
        unlike = f" (in {quantized.precision.upper()})" if quantized.precision != final.precision else ""
        met, option = speedup >= recipe.speedup, f"--speedup {math.floor(speedup * 98) / 100:g}"
        reached = f"{speedup:.2f}x the unpruned speed{unlike}, with {recipe.speedup:g}x asked"
    elif recipe.latency_ms is not None:
        met, option = ms <= recipe.latency_ms, f"--latency-ms {ms * 1.02:.3g}"
        reached = f"{ms:.3g} ms, with {recipe.latency_ms:g} allowed"
    elif recipe.ratio and (final.latency.low_ms or 0) > CLEARLY_SLOWER * (
        quantized.latency.high_ms or math.inf
    ):
        detail = f"Pruning made it slower: {ms:.3g} ms against {quantized.latency.ms:.3g}. --speedup times the widths."
        return [GoalCheck(name="speed", passed=False, detail=detail)]
    else:
        return []
    if final.latency.basis != "measured":
        return [
            GoalCheck(name="speed", passed=None, detail=f"Estimated at {reached}. Measure it with --host.")
        ]
    return [
        GoalCheck(name="speed", passed=met, detail=f"{reached}." + ("" if met else f" {option} would pass."))
    ]

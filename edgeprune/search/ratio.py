"""Prunes to a given ratio and sparsity, in one round or several."""

import time
from collections.abc import Callable

import torch
from torch import Tensor

from edgeprune import progress
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.network.layers import total_macs
from edgeprune.prune.importance import norm_scales
from edgeprune.prune.sparsity import choose_masks, masked
from edgeprune.prune.survey import Student
from edgeprune.recover.training import Length, fit
from edgeprune.search.coach import Coach
from edgeprune.search.schedule import Attempt, Schedule

REPAIR_SHARE = 0.3  # Of the time, when training follows.
BN_PENALTY, BN_RATE = 0.5, 0.01


def prune_to_ratio(coach: Coach, schedule: Schedule) -> list[Attempt]:
    """The model that each round ends with."""
    recipe, student, attempts = coach.recipe, Student.of(coach.dense), []
    schedule.size = 1
    if recipe.bn_sparsity_epochs:
        student = _with_sparse_scales(coach, student, schedule)
    for done in range(1, recipe.rounds + 1):
        # Steps shrink as the model nears its limit, where each channel costs more.
        progress_share = 1 - (1 - done / recipe.rounds) ** 2
        if recipe.ratio:
            student = _cut(
                coach, student, recipe.ratio * progress_share, schedule, last=done == recipe.rounds
            )
        masks = None
        if recipe.sparsity and (recipe.sparsity != "2:4" or done == recipe.rounds):
            amount = recipe.sparsity if isinstance(recipe.sparsity, str) else recipe.sparsity * progress_share
            masks = choose_masks(student.net, amount, recipe.scope, recipe.exclude)
            net = masked(student.net, masks)
            student = student._replace(net=net if recipe.repair == "none" else coach.recalibrated(net))
        if done == 1:
            coach.prepare(schedule.left())
        length = schedule.take(1 / (recipe.rounds - done + 1), coach.judging_seconds)
        student = coach.tune(student, length, masks)
        attempts.append(Attempt(student.net, time.monotonic(), coach.drop(student.net).points))
        progress.say(f"Round {done}: {attempts[-1].drop:+.1f} points lost on training data set aside.")
    return attempts


def _cut(coach: Coach, student: Student, ratio: float, schedule: Schedule, last: bool) -> Student:
    recipe, survey = coach.recipe, coach.survey(student)
    student = survey.cut(survey.at_ratio(ratio, recipe.scope), compensate=recipe.repair == "refit")
    share = total_macs(student.net) / total_macs(coach.dense)
    schedule.size = share**0.8  # Latency falls more slowly than the arithmetic.
    if last and share == 1:
        cause = (
            f"widths are kept to multiples of {coach.limits.alignment}, and within any caps. Raise --ratio"
            if survey.channels.groups
            else "every channel is frozen; `edgeprune inspect` says why. Use --ratio 0 to quantize only"
        )
        raise InputError(f"Nothing was pruned at ratio {ratio:g}: {cause}.")
    progress.say(f"Pruned to ratio {ratio:.3g}: {share:.0%} of the multiply-accumulates are left.")
    return coach.repair(
        student, schedule.seconds * (REPAIR_SHARE if schedule.trains else 0.8) / recipe.rounds
    )


def _with_sparse_scales(coach: Coach, student: Student, schedule: Schedule) -> Student:
    """Network slimming (Liu et al., 2017): an L1 penalty drives the scales of idle channels to zero."""
    length = Length(schedule.seconds / 3, coach.recipe.bn_sparsity_epochs)
    lesson = coach.lesson()._replace(penalty=_scale_penalty(student.net))
    return student._replace(net=fit(student.net, lesson, length, BN_RATE, coach.recipe.seed))


def _scale_penalty(dense: Network) -> Callable[[Network], Tensor]:
    sizes = {
        name: float(dense.get_parameter(name).detach().abs().mean()) + 1e-8 for name in norm_scales(dense)
    }
    return lambda net: (
        BN_PENALTY
        * torch.stack([net.get_parameter(name).abs().mean() / size for name, size in sizes.items()]).sum()
    )

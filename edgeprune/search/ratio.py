"""Prunes to a given ratio and sparsity, in one round or several."""

from functools import partial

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
from edgeprune.search.rounds import Attempt, Cut, Rounds
from edgeprune.search.schedule import Schedule

REPAIR_SHARE = 0.3  # Of the time, when training follows.
BN_PENALTY, BN_RATE = 0.5, 0.01


def prune_to_ratio(rounds: Rounds) -> list[Attempt]:
    count = rounds.coach.recipe.rounds
    rounds.schedule.size = 1
    return rounds.run([1 / (count - done) for done in range(count)], partial(_next_cut, rounds))


def _next_cut(rounds: Rounds) -> Cut:
    coach, schedule, recipe = rounds.coach, rounds.schedule, rounds.coach.recipe
    student = rounds.attempts[-1].student if rounds.attempts else Student.of(coach.dense)
    if recipe.bn_sparsity_epochs and not rounds.attempts:
        student = _with_sparse_scales(coach, student, schedule)
    # Steps shrink as the model nears its limit, where each channel costs more.
    way = 1 - (1 - (len(rounds.attempts) + 1) / recipe.rounds) ** 2
    if recipe.ratio:
        student = _cut(coach, student, recipe.ratio * way, schedule, last=way == 1)
    if not recipe.sparsity or (recipe.sparsity == "2:4" and way < 1):
        return Cut(student)
    amount = recipe.sparsity if isinstance(recipe.sparsity, str) else recipe.sparsity * way
    masks = choose_masks(student.net, amount, recipe.scope, recipe.exclude)
    net = masked(student.net, masks)
    return Cut(student._replace(net=net if recipe.repair == "none" else coach.recalibrated(net)), masks=masks)


def _cut(coach: Coach, student: Student, ratio: float, schedule: Schedule, last: bool) -> Student:
    recipe, survey = coach.recipe, coach.survey(student)
    student = survey.cut(survey.at_ratio(ratio, recipe.scope), compensate=recipe.repair == "refit")
    share = total_macs(student.net) / total_macs(coach.dense)
    schedule.size = share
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
    scales = {name: student.net.get_parameter(name).detach() for name in norm_scales(student.net)}
    sizes = {name: float(scale.abs().mean()) + 1e-8 for name, scale in scales.items()}
    lesson = coach.lesson()._replace(penalty=partial(_scale_penalty, sizes))
    return student._replace(net=fit(student.net, lesson, length, BN_RATE, coach.recipe.seed))


def _scale_penalty(sizes: dict[str, float], net: Network) -> Tensor:
    return (
        BN_PENALTY
        * torch.stack([net.get_parameter(name).abs().mean() / size for name, size in sizes.items()]).sum()
    )

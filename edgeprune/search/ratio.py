"""Prunes to a given ratio and sparsity, in one round or several."""

from functools import partial

from edgeprune import plan, progress
from edgeprune.clock import Deadline
from edgeprune.errors import InputError
from edgeprune.network.layers import total_macs
from edgeprune.prune.analysis import Student
from edgeprune.search.rounds import Rounds
from edgeprune.training.loop import Length

# The most of the time for a refit, or for slimming, where fine-tuning is still to come.
REPAIR_FRACTION = 0.3


def prune_to_ratio(rounds: Rounds) -> Student:
    student, count = rounds.pruner.dense, rounds.pruner.recipe.rounds
    for index in range(count):
        student = rounds.run(index, [1] * count, partial(_next_start, rounds, student, index), 0)
    return student


def _next_start(rounds: Rounds, student: Student, index: int) -> Student:
    """Round i of n goes 1 - (1 - i / n)^2 of the way, since the last channels cost the most."""
    pruner, recipe = rounds.pruner, rounds.pruner.recipe
    if recipe.bn_sparsity_epochs and not index:
        length = Length(rounds.budget.left().seconds * REPAIR_FRACTION, recipe.bn_sparsity_epochs)
        student = pruner.slim(student, length)
    way = 1 - (1 - (index + 1) / recipe.rounds) ** 2
    if recipe.ratio:
        student = _pruned(rounds, student, recipe.ratio * way, last=way == 1)
    if not recipe.sparsity or (recipe.sparsity == "2:4" and way < 1):
        return student
    return pruner.sparsify(
        student, plan.Sparsify(amount="2:4" if recipe.sparsity == "2:4" else recipe.sparsity * way)
    )


def _pruned(rounds: Rounds, student: Student, ratio: float, last: bool) -> Student:
    pruner, recipe, analysis = rounds.pruner, rounds.pruner.recipe, rounds.pruner.analysis(student)
    student = pruner.prune(student, plan.Prune(units=analysis.at_ratio(ratio, recipe.scope).kept))
    fraction = total_macs(student.net) / total_macs(pruner.dense.net)
    if last and fraction == 1:
        cause = (
            f"widths are kept to multiples of {pruner.limits.alignment}, and within any caps. Raise --ratio"
            if analysis.channels.groups
            else "every channel is frozen; `edgeprune inspect` says why. Use --ratio 0 to quantize only"
        )
        raise InputError(f"Nothing was pruned at ratio {ratio:g}: {cause}.")
    progress.say(f"Pruned to ratio {ratio:.3g}: {fraction:.0%} of the multiply-accumulates are left.")
    seconds = rounds.budget.left().seconds * (REPAIR_FRACTION if rounds.budget.trains else 1)
    return pruner.repair(student, Deadline(seconds / recipe.rounds))

"""The pruning stage: hands the search its time and its way to measure, and keeps what it found."""

from collections.abc import Sequence

import onnx

from edgeprune import tasks
from edgeprune.cache import Shelf
from edgeprune.data import Dataset
from edgeprune.errors import InputError
from edgeprune.network import Network
from edgeprune.network.layers import fold_batch_norms
from edgeprune.pipeline.deployer import Deployer
from edgeprune.prune.importance import norm_scales
from edgeprune.prune.survey import Limits
from edgeprune.quantize import Compressed
from edgeprune.recipe import Recipe
from edgeprune.search.coach import Coach
from edgeprune.search.goals import Search
from edgeprune.search.latency import LatencyModel
from edgeprune.search.ratio import prune_to_ratio
from edgeprune.search.rounds import Attempt, Rounds
from edgeprune.search.schedule import Schedule
from edgeprune.target import Target

PRUNING_SHARE = 0.9  # Of the allowed drop. Quantizing gets the rest.


def prunes(recipe: Recipe, model: Network | onnx.ModelProto) -> bool:
    return isinstance(model, Network) and bool(recipe.searches or recipe.ratio or recipe.sparsity)


def check_request(recipe: Recipe, model: Network | onnx.ModelProto, target: Target) -> None:
    """Refuse what cannot be done, before any time is spent."""
    if recipe.sparsity == "2:4" and not target.sparsity:
        raise InputError(
            f"{target.name} has no 2:4 kernels, so that would cost accuracy and gain nothing. Use --ratio."
        )
    if isinstance(model, Network):
        Limits.of(model, 1, recipe.exclude, recipe.cap)
        if recipe.importance == "bn":
            norm_scales(model)
    elif recipe.ratio or recipe.sparsity or recipe.speedup:
        raise InputError(
            "An ONNX file can be quantized but not pruned. Give --model its PyTorch form, or use --ratio 0."
        )


def starting_point(recipe: Recipe, dense: Network) -> Network:
    """BatchNorm is folded away, which trains a quarter faster, unless the method reads it or the raw weights."""
    reads_raw = recipe.importance in ("l1", "l2", "bn") or recipe.repair == "bn" or recipe.sparsity
    return dense if reads_raw else fold_batch_norms(dense)


def prune(
    dense: Network,
    dataset: Dataset,
    deployer: Deployer,
    quantized: Compressed,
    unseen: tasks.Score,
    schedule: Schedule,
    shelf: Shelf,
) -> tuple[list[Attempt], Attempt | None]:
    """Every round's model, and the one to ship unless that is the dense one.

    `quantized` is the dense model as it would be deployed, and `unseen` its float score on held-out data.
    """
    recipe = deployer.recipe
    coach = Coach(
        starting_point(recipe, dense), dataset, recipe, deployer.target.alignment[quantized.precision]
    )
    rounds = Rounds(coach, schedule, shelf)
    if not recipe.searches:
        return prune_to_ratio(rounds), rounds.attempts[-1]
    search = Search(rounds, _latency_model(coach.dense, deployer, quantized))
    if recipe.speedup or recipe.latency_ms:
        chosen = search.to_latency(recipe.latency_ms or search.latency.dense_ms / (recipe.speedup or 1))
    else:
        coach.unseen = unseen.value
        chosen = search.within_drop((recipe.allowed_drop or 0) * PRUNING_SHARE)
    return rounds.attempts, chosen


def _latency_model(dense: Network, deployer: Deployer, quantized: Compressed) -> LatencyModel:
    gpu = deployer.target.runtime != "onnxruntime"
    if not deployer.device.can_run:
        return LatencyModel(dense, gpu, None, None)
    reference = deployer.draft(dense, quantized.precision)

    def shares(nets: Sequence[Network]) -> list[float]:
        drafts = [deployer.draft(net, quantized.precision) for net in nets]
        dense_ms, *latencies = deployer.time_models([reference, *drafts])
        return [ms / dense_ms for ms in latencies]

    model = LatencyModel(dense, gpu, deployer.time_models([quantized.model])[0], shares)
    model.measure([dense])  # Shows how long a timing takes.
    return model

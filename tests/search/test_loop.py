import math
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import models, plan, tasks
from edgeprune.cache import Cache
from edgeprune.clock import Stopwatch
from edgeprune.latency.cpu import CpuCost
from edgeprune.network.layers import total_macs
from edgeprune.prune import stems
from edgeprune.prune.analysis import Student
from edgeprune.recipe import Recipe
from edgeprune.search import loop
from edgeprune.search.goals import AccuracyGoal, SpeedGoal
from edgeprune.search.latency import LatencyModel
from edgeprune.search.pruner import Pruner
from edgeprune.search.rounds import Budget, Rounds
from edgeprune.training.hardware import is_accelerated, runner
from tests.nets import conv, head, stripes


def best_on_a_device_double(module, data, goal, epochs, **options):
    """The double takes 10 ms for the dense network: 1 ms fixed, and the rest in step with the MACs."""
    subject = models.prepare(module, data)
    dataset, pruner = subject.dataset, Pruner(subject.model, subject.dataset, recipe(**options), 2)
    dense = pruner.dense.net

    def speedups(nets):
        return [1 / (0.1 + 0.9 * total_macs(net) / total_macs(dense)) for net in nets]

    def score(net):
        return tasks.evaluate(runner(net), dataset.val, dataset.task, runner(dense))

    search = loop.Search(
        goal,
        Rounds(pruner, Budget(Stopwatch(), math.inf, epochs), Cache(None)),
        LatencyModel(dense, CpuCost(), 10, speedups),
        lambda student, last: SimpleNamespace(student=student, speedup=speedups([student.net])[0]),
        lambda candidate: tasks.paired_drop(score(dense), score(candidate.student.net)),
        deploy_seconds=1,
        times_quickly=True,
    )
    search.run(Cache(None), "")
    best = goal.ranked(search.points)[0]
    return search.candidates[best], search.points[best], pruner


def recipe(**options):
    return Recipe(model=None, data=None, target="cpu", **options)


@pytest.mark.parametrize("speedup", [1.4, 3])
def test_a_speed_goal_is_met_without_much_overshoot(trained, stripes_file, speedup):
    best, _, _ = best_on_a_device_double(trained, stripes_file, SpeedGoal(speedup), epochs=1)
    assert speedup <= best.speedup < speedup * 1.15


def test_timing_noise_does_not_rank_a_network_above_its_further_training():
    pruned = Student(None, {}, (plan.Prune(units=(4,)),))
    tuned = pruned.after(plan.FineTune(runs=(), expected_epochs=1, batch_size=1))
    rows = (pruned, 1.6, 0.8), (tuned, 1.5, 0.4), (Student(None, {}, (plan.Prune(units=(8,)),)), 1.2, 0)
    candidates = [
        SimpleNamespace(student=one, speedup=x, drop=tasks.Drop(y, 0.1, y, 0.1)) for one, x, y in rows
    ]
    rounds, goal = (
        SimpleNamespace(pruner=SimpleNamespace(steps_had=lambda one: len(one.steps))),
        AccuracyGoal(1),
    )
    points = loop.Search(goal, rounds, None, None, lambda one: one.drop, 1, True, candidates).points
    assert [one.speedup for one in points] == pytest.approx([1.55, 1.55, 1.2])
    assert goal.ranked(points)[0] == goal.next_move(points, False, 1).parent == 1


def test_a_goal_out_of_reach_gives_the_nearest_model(trained, stripes_file):
    assert 7.5 < best_on_a_device_double(trained, stripes_file, SpeedGoal(20), epochs=0)[0].speedup < 10


@pytest.mark.parametrize("epochs", [0, 1])
def test_an_accuracy_goal_gives_a_fast_model_within_it(trained, stripes_file, epochs):
    _, point, _ = best_on_a_device_double(trained, stripes_file, AccuracyGoal(3, max_rounds=3), epochs)
    assert point.drop.points <= 3 and point.speedup > 2


def test_a_candidate_is_repeated_exactly_from_its_steps_alone(trained, stripes_file, monkeypatch, on_the_cpu):
    monkeypatch.setattr(loop, "MIN_TRIAL_STEPS", 1)
    best, _, pruner = best_on_a_device_double(trained, stripes_file, AccuracyGoal(5, max_rounds=2), epochs=3)
    kinds = [step.kind for step in best.student.steps]
    assert ("fine-tune", "fine-tune") in pairwise(kinds)  # It won a trial first.
    subject = models.prepare(trained, stripes_file)
    again = Pruner(subject.model, subject.dataset, pruner.recipe, 2).replay(best.student.steps)
    torch.testing.assert_close(again.net.state_dict(), best.student.net.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("epochs, exclude, patch", [(1, [], 4), (1, ["0"], None), (0, [], None)])
def test_a_costly_stem_is_replaced_unless_excluded_or_never_trained(
    tmp_path, monkeypatch, epochs, exclude, patch
):
    monkeypatch.setattr(stems, "STEPS", 50)
    # Like photographs, and unlike noise, these images lose little when their patches are cut to a few components.
    coarse = torch.from_numpy(stripes(300, size=4)[0])
    np.savez(tmp_path / "x.npz", x=nn.functional.interpolate(coarse, 32, mode="bilinear").numpy())
    torch.manual_seed(0)
    stem = nn.Sequential(conv(3, 16, 9), nn.MaxPool2d(4))
    module = nn.Sequential(
        stem, conv(16, 32, stride=4), head(32, 1024), nn.ReLU(), nn.Linear(1024, 64)
    ).eval()
    options = {"exclude": exclude, "cap": {"1": 0.1}, "resize": False}
    best, _, pruner = best_on_a_device_double(module, tmp_path / "x.npz", SpeedGoal(3.5), epochs, **options)
    assert stems.patch_of(best.student.net) == patch
    again = pruner.replay(best.student.steps).net
    assert again.code == best.student.net.code
    if not is_accelerated():  # A GPU's sums need not repeat to the bit, and training amplifies that.
        torch.testing.assert_close(again.state_dict(), best.student.net.state_dict())

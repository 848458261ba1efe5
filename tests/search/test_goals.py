from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from edgeprune import models
from edgeprune.cache import Shelf
from edgeprune.network.core import clone
from edgeprune.network.layers import fold_batch_norms, total_macs
from edgeprune.prune import stems
from edgeprune.prune.survey import Student
from edgeprune.recipe import Recipe
from edgeprune.recover.training import Length
from edgeprune.search import coach as coaching
from edgeprune.search.candidates import Candidates
from edgeprune.search.coach import Coach
from edgeprune.search.goals import Search
from edgeprune.search.latency import LatencyModel
from edgeprune.search.rounds import Rounds
from edgeprune.search.schedule import Schedule
from tests.nets import conv, head, stripes


def search_on_a_device_double(trained, data, epochs, **options):
    """The double takes 10 ms for the dense network: 1 ms fixed, and the rest in step with the MACs."""
    subject = models.prepare(trained, data)
    dense = fold_batch_norms(subject.model)

    def shares(nets):
        return [0.1 + 0.9 * total_macs(net) / total_macs(dense) for net in nets]

    coach = Coach(dense, subject.dataset, Recipe(model=None, data=None, target="cpu", **options), 2)
    return Search(
        Rounds(coach, Schedule(epochs=epochs), Shelf(None)), LatencyModel(dense, False, 10, shares)
    ), shares


@pytest.mark.parametrize("goal_ms", [7, 3.5])
def test_a_latency_goal_is_met_without_much_overshoot(trained, stripes_file, goal_ms):
    search, shares = search_on_a_device_double(trained, stripes_file, epochs=1)
    assert 0.9 * goal_ms < 10 * shares([search.to_latency(goal_ms).student.net])[0] <= goal_ms


def test_a_goal_out_of_reach_gives_the_nearest_model_and_an_easy_one_prunes_nothing(trained, stripes_file):
    search, _ = search_on_a_device_double(trained, stripes_file, epochs=0)
    assert search.to_latency(11) is None
    assert 1 < search.to_latency(0.5).latency_ms < 1.3


@pytest.mark.parametrize("epochs", [0, 3])
def test_an_accuracy_goal_gives_the_fastest_model_that_kept_it(trained, stripes_file, epochs):
    search, _ = search_on_a_device_double(trained, stripes_file, epochs)
    best = search.within_drop(3)
    assert best.drop.points <= 3 and best.latency_ms < 6
    assert all(
        attempt.drop.points > 1.5
        for attempt in search.rounds.attempts
        if attempt.latency_ms < best.latency_ms
    )


def test_when_every_round_loses_too_much_a_mild_cut_is_kept_untrained(trained, stripes_file, monkeypatch):
    search, _ = search_on_a_device_double(trained, stripes_file, epochs=1)
    ruined = search._dense.best(0.05).student
    monkeypatch.setattr(search.coach, "tune", lambda *_: ruined)
    best = search.within_drop(3)
    *others, last = search.rounds.attempts
    assert min(attempt.drop.points for attempt in others) > 3
    assert best is last and best.drop.points <= 3 and best.latency_ms < 9


def test_more_of_a_cut_is_expected_to_last_when_training_is_short(trained, stripes_file):
    short, ample, more = (
        search_on_a_device_double(trained, stripes_file, epochs)[0]._dense._lasting(0.1)
        for epochs in (1, 8, 50)
    )
    assert 0.1 > short > 2 * ample and ample == pytest.approx(more)


def test_a_short_training_that_overshoots_is_taken_halfway(trained, stripes_file, monkeypatch):
    coach = search_on_a_device_double(trained, stripes_file, epochs=1)[0].coach
    start, end = clone(coach.dense), clone(coach.dense)
    for net, error in ((start, 1), (end, -1)):
        list(net.parameters())[-1].data[0] += error
    coach.rate = 0.01
    monkeypatch.setattr(coaching, "fit", lambda *_: end)
    tuned = coach.tune(Student.of(start), Length(epochs=1)).net
    assert coach.distance(tuned) < coach.distance(start) / 10


@pytest.mark.parametrize("epochs, exclude, patch", [(1, [], 4), (1, ["0"], None), (0, [], None)])
def test_a_costly_stem_is_replaced_unless_excluded_or_never_trained(
    tmp_path, monkeypatch, epochs, exclude, patch
):
    monkeypatch.setattr(stems, "STEPS", 50)
    np.savez(tmp_path / "x.npz", x=stripes(300, size=32)[0])
    stem = nn.Sequential(conv(3, 16, 9), nn.MaxPool2d(4))
    module = nn.Sequential(
        stem, conv(16, 32, stride=4), head(32, 1024), nn.ReLU(), nn.Linear(1024, 64)
    ).eval()
    search, _ = search_on_a_device_double(module, tmp_path / "x.npz", epochs, exclude=exclude, cap={"1": 0.1})
    assert stems.patch_of(search.to_latency(2.8).student.net) == patch


def test_what_was_only_memorised_is_not_counted_as_lost(trained, stripes_file):
    search, _ = search_on_a_device_double(trained, stripes_file, epochs=1)
    coach, net = search.coach, search._dense.best(0.05).student.net
    lost = coach.drop(net).points
    coach.unseen = coach.dense_score.value - 20
    assert lost > 50 and lost - 20 < coach.drop(net).points < lost - 18
    coach.unseen = coach.dense_score.low + 0.1  # A gap that could be luck.
    assert coach.drop(net).points == lost


def test_a_hard_sample_set_aside_does_not_hide_what_is_lost(trained, stripes_file, monkeypatch):
    coach = search_on_a_device_double(trained, stripes_file, epochs=1)[0].coach
    dense = SimpleNamespace(soft=np.repeat([100.0, 0], [80, 20]), value=80, low=72, metric="any")
    # Right on 90% of what the dense model gets right, and on 30% of the rest.
    student = SimpleNamespace(soft=np.repeat([100.0, 0, 100, 0], [72, 8, 6, 14]))
    coach.dense_score = dense
    monkeypatch.setattr(coach, "_score", lambda net: student)
    assert coach.drop(None).points == pytest.approx(80 - 78)
    coach.unseen = 90
    assert coach.drop(None).points == pytest.approx(90 - (0.9 * 90 + 0.3 * 10))


def test_damage_past_that_of_a_blank_answer_counts_for_less_only_with_training(trained, stripes_file):
    trains, untrained = (search_on_a_device_double(trained, stripes_file, epochs)[0] for epochs in (1, 0))
    blank = trains.coach.blank_distance
    slight, ruinous = (trains._dense._lasting(blank * times) / times for times in (0.01, 3))
    assert 0 < ruinous < slight / 2
    assert untrained._dense._lasting(3 * blank) == 3 * blank


def test_of_two_cuts_with_equal_damage_a_small_network_prefers_the_one_with_more_weights(
    trained, stripes_file, monkeypatch
):
    search, _ = search_on_a_device_double(trained, stripes_file, epochs=1)
    candidates = search._dense
    mild, deep = candidates.best(0.8), candidates.best(0.2)
    monkeypatch.setattr(search.coach, "distance", lambda net: 1.0)
    assert candidates._harm(deep.student.net, mild.front) > 1.2 * candidates._harm(
        mild.student.net, mild.front
    )


@pytest.mark.parametrize("share, nearest", [(0.78, 0.8), (0.45, 0.4), (0.41, 0.4)])
def test_the_nearer_of_two_coarse_cuts_is_taken(share, nearest):
    def at(limit):
        return SimpleNamespace(
            share=max(step for step in (0.4, 0.8, 1) if step <= limit), front=None, again=at
        )

    double = SimpleNamespace(best=at, _options=lambda front: list(map(at, (1, 0.8, 0.4))))
    assert Candidates.near(double, share).share == nearest

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import models
from edgeprune.data import Task
from edgeprune.network.layers import fold_batch_norms
from edgeprune.prune.sparsity import choose_masks, masked
from edgeprune.prune.survey import Student
from edgeprune.recipe import Recipe
from edgeprune.recover import rate
from edgeprune.recover import refit as refitting
from edgeprune.recover.matching import FEATURE_AXES, OutputMatch, leading_axes
from edgeprune.recover.optimizer import Soap
from edgeprune.recover.teacher import Teacher
from edgeprune.recover.training import Length
from edgeprune.recover.views import View
from edgeprune.search import coach as coaching
from edgeprune.search.coach import Coach
from tests.nets import Net, conv


def coach_for(module, data, fold=True, **options):
    subject = models.prepare(module, data)
    recipe = Recipe(model=None, data=None, target="cpu", ratio=0.5, **options)
    return Coach(fold_batch_norms(subject.model) if fold else subject.model, subject.dataset, recipe, 1)


def halved(coach):
    survey = coach.survey(Student.of(coach.dense))
    return survey.cut(survey.at_ratio(0.6, "local"), compensate=False)


@pytest.mark.parametrize("repair, fold, gain", [("refit", True, 10), ("refit", False, 5), ("bn", False, 1.2)])
def test_repair_mends_much_of_the_damage(trained, stripes_file, repair, fold, gain):
    coach = coach_for(trained, stripes_file, fold, repair=repair)
    student = halved(coach)
    assert coach.distance(coach.repair(student).net) < coach.distance(student.net) / gain


def test_a_refit_short_of_memory_gives_the_same_weights(trained, stripes_file, monkeypatch):
    coach = coach_for(trained, stripes_file)
    arguments = (halved(coach), coach.teacher.split.sample(128, 0))
    run = lambda student, split: refitting.refit(student.net, coach.dense, student.kept, split).state_dict()  # noqa: E731
    roomy = run(*arguments)
    monkeypatch.setattr(refitting, "MAX_HELD_BYTES", 0)
    torch.testing.assert_close(run(*arguments), roomy)


@pytest.mark.parametrize("distill_weight", [0, 0.4, 1])
def test_training_wins_back_what_was_lost(trained, stripes_file, distill_weight):
    coach = coach_for(trained, stripes_file, distill_weight=distill_weight)
    student = halved(coach)
    assert coach.distance(student.net) > 0.3
    coach.prepare(Length(epochs=3))
    assert coach.drop(coach.tune(student, Length(epochs=3)).net).points < 3


def test_a_training_that_goes_wrong_gives_back_its_start(trained, stripes_file, monkeypatch):
    coach = coach_for(trained, stripes_file)
    student = coach.repair(halved(coach))
    monkeypatch.setattr(coaching, "best_rate", lambda *_: 1e3)
    assert coach.tune(student, Length(epochs=0.5)).net is student.net
    assert coach.rate < 500 and coach.unmended > 1


def test_masks_hold_through_training(trained, stripes_file):
    coach = coach_for(trained, stripes_file, fold=False)
    masks = choose_masks(coach.dense, 0.9, "local")
    sparse = Student.of(masked(coach.dense, masks))
    tuned = coach.tune(sparse, Length(epochs=1), masks).net
    assert tuned is not sparse.net
    assert all(torch.equal(tuned.get_parameter(name) != 0, mask) for name, mask in masks.items())


def test_the_optimizer_does_not_care_about_the_weights_scale():
    def final_loss(scale):
        torch.manual_seed(0)
        x = torch.randn(256, 16) @ torch.randn(16, 16)
        y, weight = x @ torch.randn(8, 16).T, nn.Parameter(torch.randn(8, 16) * scale)
        optimizer = Soap([weight])
        for step in range(300):
            optimizer.param_groups[0]["lr"] = 0.1 * (1 - step / 300)
            optimizer.zero_grad()
            (loss := (x @ weight.T / scale - y).square().mean() / y.var()).backward()
            optimizer.step()
        return loss.item()

    assert max(map(final_loss, (1e-3, 1, 1e3))) < 1e-3


@pytest.mark.parametrize("task", ["classification", "unlabelled"])
def test_the_probe_has_the_curvature_of_the_loss(task):
    torch.manual_seed(0)
    outputs = torch.randn(20_000, 5) * torch.tensor([1, 2, 3, 1, 1])
    match, step = OutputMatch(Task(task), [outputs], 2), torch.randn(5) * 0.1
    (gradient,) = torch.autograd.grad(match.probe([outputs.requires_grad_()]), outputs)
    predicted = (gradient @ step).square().mean() / 2
    assert float(predicted) == pytest.approx(match.loss([outputs + step], [outputs]).item(), rel=0.06)


def test_a_view_moves_pictures_masks_and_features_alike():
    picture, view = torch.arange(2 * 64.0).reshape(2, 1, 8, 8), View(0.25, -0.125, mirrored=True)
    moved, mask = view.picture(picture), view.labels(picture[:, 0].long())
    torch.testing.assert_close(view.features(picture, lag=0), moved)
    assert torch.equal(mask[mask != 255], moved[:, 0].long()[mask != 255]) and (mask == 255).sum() == 2 * (
        64 - 42
    )


@pytest.mark.parametrize("sided", [False, True])
def test_pictures_are_mirrored_only_if_that_keeps_their_class(sided):
    def forward(m, x):
        halves = torch.stack([x[..., :16].mean((1, 2, 3)), x[..., 16:].mean((1, 2, 3))], 1)
        return (
            m.a(x).mean((2, 3)) * 0
            - torch.arange(10) // 2 * 9
            + (halves if sided else halves.sum(1, keepdim=True) * torch.tensor([1, -1])).repeat(1, 5)
        )

    subject = models.prepare(Net(forward, a=conv(3, 10)), "digits", input_size=(32, 32))
    assert Teacher(subject.model, subject.dataset.task, subject.dataset.train, 2).views.mirror != sided


def test_remembered_targets_equal_fresh_ones(trained, stripes_file):
    teacher = coach_for(trained, stripes_file).teacher
    teacher.remember()
    rows = np.array([5, 600, 33])
    inputs = tuple(map(torch.from_numpy, teacher.split.batch(rows).inputs))
    remembered = teacher.targets(rows, View(), [torch.zeros_like(inputs[0])])
    torch.testing.assert_close(remembered.outputs, teacher.answer(inputs).outputs, atol=0.1, rtol=0.05)


def test_wide_features_are_cut_to_their_leading_axes():
    torch.manual_seed(0)
    signal = torch.randn(128, 5, 5, 100) @ torch.randn(100, 512)
    features = (signal + 0.1 * torch.randn_like(signal)).movedim(-1, 1).split(32)
    axes = leading_axes(features, torch.zeros(128, 10))
    assert axes.shape == (512, FEATURE_AXES) and (signal @ axes).norm() > 0.999 * signal.norm()
    assert leading_axes(features, torch.zeros(128, 1000)) is None
    assert leading_axes(features[:1], torch.zeros(32, 10)) is None


@pytest.mark.parametrize("ideal", [0.005, 0.007, 0.018, 0.05])
def test_the_rate_is_found_between_those_that_are_tried(trained, stripes_file, monkeypatch, ideal):
    monkeypatch.setattr(rate, "fit", lambda net, lesson, length, tried, seed, masks: tried)
    monkeypatch.setattr(rate, "TAUGHT_RATE", 0)
    coach = coach_for(trained, stripes_file)
    short, long = (
        rate.best_rate(coach.dense, coach.lesson(), length, lambda tried: np.log(tried / ideal) ** 2, 0)
        for length in (Length(epochs=1), Length(epochs=100))
    )
    assert (short, long) == pytest.approx((ideal, min(ideal, rate.MAX_TAUGHT_RATE)))

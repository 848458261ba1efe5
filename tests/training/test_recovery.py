import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import models
from edgeprune.clock import Deadline
from edgeprune.data import Task
from edgeprune.network.core import clone
from edgeprune.plan import Sparsify
from edgeprune.recipe import Recipe
from edgeprune.search.pruner import Pruner
from edgeprune.training import learning_rate
from edgeprune.training import refit as refitting
from edgeprune.training.augmentation import Augmentation
from edgeprune.training.distillation import FEATURE_AXES, OutputMatch, leading_axes
from edgeprune.training.hardware import to_tensors
from edgeprune.training.loop import Length, Trained
from edgeprune.training.optimizer import Soap
from edgeprune.training.teacher import Teacher
from edgeprune.training.trainer import Hyperparameters
from tests.nets import Net, conv


def pruner_for(module, data, **options):
    subject = models.prepare(module, data)
    recipe = Recipe(**{"model": None, "data": None, "target": "cpu", "ratio": 0.5, **options})
    return Pruner(subject.model, subject.dataset, recipe, 1)


def halved(pruner):
    analysis = pruner.analysis(pruner.dense)
    return analysis.pruned(analysis.at_ratio(0.6, "local"), compensate=False)


@pytest.mark.parametrize(
    "options, gain",
    [({}, 10), ({"sparsity": 0.1}, 5), ({"repair": "bn"}, 1.2)],
    ids=["folded", "unfolded", "bn"],
)
def test_repair_recovers_much_of_the_damage(trained, stripes_file, options, gain):
    pruner = pruner_for(trained, stripes_file, **options)
    student, loss = halved(pruner), pruner.trainer.loss
    assert loss(pruner.repair(student, Deadline()).net) < loss(student.net) / gain


def test_a_refit_short_of_memory_gives_the_same_weights(trained, stripes_file, monkeypatch):
    pruner = pruner_for(trained, stripes_file)
    student = halved(pruner)
    arguments = (student.net, pruner.dense.net, student.kept, pruner.trainer.teacher.split.sample(128, 0))
    roomy = refitting.refit(*arguments).state_dict()
    monkeypatch.setattr(refitting, "MAX_HELD_BYTES", 0)
    torch.testing.assert_close(refitting.refit(*arguments).state_dict(), roomy)


@pytest.mark.parametrize("distill_weight", [0, 0.4, 1])
def test_training_wins_back_what_was_lost(trained, stripes_file, distill_weight):
    pruner = pruner_for(trained, stripes_file, distill_weight=distill_weight)
    student, score = halved(pruner), pruner.trainer._score
    assert pruner.trainer.loss(student.net) > 0.3
    settings = pruner.trainer.settings(student.net, Length(epochs=3), 0, None)
    assert score(pruner.fine_tune(student, Length(epochs=3), settings).net) > score(pruner.dense.net) - 3


def test_a_training_that_goes_wrong_gives_back_its_start(trained, stripes_file):
    pruner = pruner_for(trained, stripes_file)
    student = pruner.repair(halved(pruner), Deadline())
    assert pruner.fine_tune(student, Length(epochs=0.5), Hyperparameters(1e3, 0.5)).net is student.net


def test_a_short_training_that_overshoots_is_taken_halfway(trained, stripes_file):
    trainer = pruner_for(trained, stripes_file, ratio=None).trainer
    start, end = clone(trainer.dense), clone(trainer.dense)
    for net, error in ((start, 1), (end, -1)):
        list(net.parameters())[-1].data[0] += error
    assert trainer.loss(trainer.best_of(start, end, 1)) < trainer.loss(start) / 10


def test_masks_hold_through_training(trained, stripes_file):
    pruner = pruner_for(trained, stripes_file, sparsity=0.9)
    sparse = pruner.sparsify(pruner.dense, Sparsify(amount=0.9))
    tuned = pruner.fine_tune(sparse, Length(epochs=1), Hyperparameters(0.02, 1)).net
    assert tuned is not sparse.net and pruner.masks(sparse)
    assert all(
        torch.equal(tuned.get_parameter(name) != 0, mask) for name, mask in pruner.masks(sparse).items()
    )


def test_short_trainings_in_a_row_see_all_of_the_training_data(trained, stripes_file, on_the_cpu):
    pruner = pruner_for(trained, stripes_file)
    student, memory = halved(pruner), pruner.trainer.teacher._memory
    student = pruner.fine_tune(student, Length(epochs=0.5), Hyperparameters(0.01, 1))
    assert memory.held.sum() < 500
    pruner.fine_tune(student, Length(epochs=0.5), Hyperparameters(0.01, 1))
    assert memory.held.all()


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
            optimizer.follow()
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


def test_a_view_moves_images_masks_and_features_alike():
    image, augmentation = (
        torch.arange(2 * 64.0).reshape(2, 1, 8, 8),
        Augmentation(0.25, -0.125, mirrored=True),
    )
    moved, mask = augmentation.image(image), augmentation.labels(image[:, 0].long())
    torch.testing.assert_close(augmentation.features(image, lag=0), moved)
    assert torch.equal(mask[mask != 255], moved[:, 0].long()[mask != 255]) and (mask == 255).sum() == 2 * (
        64 - 42
    )


@pytest.mark.parametrize("sided", [False, True])
def test_images_are_mirrored_only_if_that_keeps_their_class(sided):
    def forward(m, x):
        halves = torch.stack([x[..., :16].mean((1, 2, 3)), x[..., 16:].mean((1, 2, 3))], 1)
        return (
            m.a(x).mean((2, 3)) * 0
            - torch.arange(10) // 2 * 9
            + (halves if sided else halves.sum(1, keepdim=True) * torch.tensor([1, -1])).repeat(1, 5)
        )

    subject = models.prepare(Net(forward, a=conv(3, 10)), "digits", input_size=(32, 32))
    assert Teacher(subject.model, subject.dataset.task, subject.dataset.train, 2).policy.mirror != sided


def test_remembered_targets_equal_fresh_ones(trained, stripes_file):
    teacher = pruner_for(trained, stripes_file).trainer.teacher
    teacher.remember(rows := np.array([5, 600, 33]))
    inputs = to_tensors(teacher.split.batch(rows).inputs)
    remembered = teacher.targets(teacher.recalled(rows, Augmentation()))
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
    monkeypatch.setattr(learning_rate, "fit", lambda net, config, length, tried, seed, masks: Trained(tried))
    monkeypatch.setattr(learning_rate, "TAUGHT_RATE", 0)
    trainer = pruner_for(trained, stripes_file).trainer
    short, long = (
        learning_rate.best_rate(
            trainer.dense, trainer.config(), length, lambda tried: np.log(tried / ideal) ** 2, 0
        )
        for length in (Length(epochs=1), Length(epochs=100))
    )
    assert (short, long) == pytest.approx((ideal, min(ideal, learning_rate.MAX_TAUGHT_RATE)))

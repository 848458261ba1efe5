"""What training sees: rare classes, strong augmentation and unlabelled images."""

import itertools
import shutil

import numpy as np
import pytest
import torch

from edgeprune import InputError, models
from edgeprune.data.unlabelled import with_unlabelled
from edgeprune.recipe import Recipe
from edgeprune.training import learning_rate
from edgeprune.training.augmentation import Augmentation, AugmentationPolicy
from edgeprune.training.loop import Length
from edgeprune.training.sampling import balanced_epoch, training_batches
from edgeprune.training.trainer import STRONG_EPOCHS, Trainer
from tests.data.samples import as_val, class_folders, save
from tests.models.nets import colour_net


@pytest.fixture
def subject(tmp_path):
    return models.prepare(colour_net(), class_folders(tmp_path / "data", "abc", 20), mean=0, std=1)


def trainer_for(subject, dataset=None, **options):
    recipe = Recipe(model=None, data=None, target="cpu", **options)
    return Trainer(subject.model, dataset or subject.dataset, recipe)


def grey_images(folder, count):
    for n in range(count):
        save(folder / "anywhere" / f"{n}.png", np.full((8, 8, 3), 100 + n, np.uint8))
    return folder


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("sizes", [(40, 40, 40), (400, 100, 25)])
def test_a_class_gets_a_part_of_the_epoch_by_the_root_of_its_size(sizes, seed):
    labels = np.repeat(np.arange(3), sizes)
    split = as_val((np.arange(len(labels), dtype="f")[:, None], labels)).val
    order = balanced_epoch(split, np.random.default_rng(seed))
    seen = np.bincount(split.batch(order).labels) / len(labels)
    np.testing.assert_allclose(seen, np.sqrt(sizes) / np.sqrt(sizes).sum(), atol=0.04)
    assert len(set(sizes)) > 1 or sorted(order) == list(range(len(labels)))


@pytest.mark.parametrize("mirror", [False, True])
def test_strong_views_differ_and_are_mirrored_only_where_that_is_allowed(mirror):
    torch.manual_seed(0)
    ramps = torch.linspace(0, 1, 16).expand(64, 3, 16, 16)
    views = AugmentationPolicy(True, mirror).distorted(ramps).cpu()
    slopes = (views[..., -1] - views[..., 0]).mean((1, 2))
    assert views.min() >= 0 and views.max() <= 1 + 1e-6 and len(slopes.unique()) > 50
    assert bool((slopes < 0).any()) == mirror


def test_only_the_mildly_augmented_samples_keep_their_labels(subject):
    config = trainer_for(subject).config(batch_size=16, strong=True)
    batch = next(training_batches(config, 0))
    (images,), (labels,), remembered = config.example(batch, Augmentation())
    assert 0 < len(labels) < len(images) and not remembered
    assert torch.equal(images[: len(labels)], batch.inputs[0][: len(labels)])
    assert torch.equal(labels, batch.labels[: len(labels)]) and not torch.allclose(images, batch.inputs[0])


@pytest.mark.parametrize(
    "epochs, distill_weight, strong",
    [(STRONG_EPOCHS, 0.4, True), (STRONG_EPOCHS - 1, 0.4, False), (99, 0, False)],
)
def test_the_teacher_is_live_only_in_a_long_distillation(
    subject, monkeypatch, epochs, distill_weight, strong
):
    monkeypatch.setattr(learning_rate, "best_rate", lambda *_: 0.01)
    trainer = trainer_for(subject, distill_weight=distill_weight)
    assert trainer.settings(subject.model, Length(epochs=epochs), 0, None).strong == strong


def test_unlabelled_images_fill_only_the_places_that_need_no_label(subject, tmp_path):
    dataset = with_unlabelled(subject.dataset, grey_images(tmp_path / "more", len(subject.dataset.train)))
    config = trainer_for(subject, dataset).config(batch_size=16, strong=True)
    for batch in itertools.islice(training_batches(config, 0), 8):
        grey = (batch.inputs[0].std((1, 2, 3)) < 1e-6).tolist()
        mild = config.mild_samples(len(grey))
        assert not any(grey[:mild]) and np.mean(grey[mild:]) == pytest.approx(0.5, abs=0.1)


def test_no_image_of_val_is_trained_on_as_an_unlabelled_one(subject, tmp_path):
    shutil.copytree(tmp_path / "data", more := tmp_path / "more")
    with pytest.raises(InputError, match="in --data already"):
        with_unlabelled(subject.dataset, more)
    dataset = with_unlabelled(subject.dataset, grey_images(more, 5))
    assert len(dataset.unlabelled) == 5 and "Left out 60 unlabelled" in " ".join(dataset.notes)
    assert dataset.fingerprint != subject.dataset.fingerprint


def test_unlabelled_images_are_refused_where_they_cannot_be_used(subject, tmp_path):
    with pytest.raises(InputError, match="no images in"):
        with_unlabelled(subject.dataset, tmp_path / "missing")
    with pytest.raises(InputError, match="image files"):
        with_unlabelled(as_val((np.zeros((3, 2), "f"), np.arange(3))), grey_images(tmp_path / "more", 1))
    with pytest.raises(ValueError, match="need distillation"):
        Recipe(model=None, data=None, target="cpu", unlabelled="more", distill_weight=0)

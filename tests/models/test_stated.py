"""What the user and the checkpoint state of a model: its preprocessing, its classes and its own code."""

import json
import selectors
import socket
import subprocess
import sys

import numpy as np
import pytest
import timm
import torch
from huggingface_hub import constants as hub
from PIL import Image
from torch import nn
from torchvision import models
from torchvision import transforms as T
from torchvision.transforms import v2

from edgeprune import tasks
from edgeprune.errors import InputError
from edgeprune.models import prepare, prepare_alone, zoo
from tests.data.samples import class_folders, noise, save, whole
from tests.models.nets import colour_net

BICUBIC = T.InterpolationMode.BICUBIC
TRANSFORMS = {
    "crop": [
        T.Resize(11, BICUBIC),
        T.CenterCrop(8),
        T.ToTensor(),
        T.Normalize((0.1, 0.5, 0.9), (0.2, 0.3, 0.4)),
    ],
    "stretch": [T.Resize((8, 8)), T.ToTensor()],
    "squash": [T.Resize((10, 10)), T.CenterCrop(8), T.ToTensor()],
    "0 to 255": [
        v2.Resize(8),
        v2.CenterCrop(8),
        v2.ToImage(),
        v2.ToDtype(torch.float32),
        v2.Normalize([9] * 3, [2] * 3),
    ],
    "preset": [models.ResNet18_Weights.DEFAULT.transforms.func(crop_size=8, resize_size=13)],
}


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for n in range(4):
        save(root / f"{n}.png", noise(21 + n, 37, 3, seed=n))
    return root


def assert_preprocessed_as(dataset, transform):
    source, row = dataset.train.source, dataset.train.rows[0]
    level = 1 / 255 / min(dataset.preprocess.image.std)
    expected = transform(Image.open(source.files.paths[row]))
    np.testing.assert_allclose(dataset.train.batch([0]).inputs[0][0], expected, atol=1.01 * level)


@pytest.mark.parametrize("name", TRANSFORMS)
def test_a_transform_is_followed_to_a_grey_level(photos, name):
    steps = TRANSFORMS[name]
    transform = steps[0] if len(steps) == 1 else T.Compose(steps)
    assert_preprocessed_as(prepare(colour_net(), photos, preprocess=transform).dataset, transform)


def test_a_random_transform_is_refused(photos):
    with pytest.raises(InputError, match="RandomCrop step"):
        prepare(colour_net(), photos, preprocess=T.Compose([T.RandomCrop(8), T.ToTensor()]))


def test_options_and_a_processors_config_state_the_same(photos, tmp_path):
    config = {
        "size": {"shortest_edge": 8},
        "crop_pct": 0.8,
        "resample": 3,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(config))
    options = {
        "resize_mode": "crop",
        "crop_fraction": 0.8,
        "interpolation": "bicubic",
        "mean": 0.5,
        "std": 0.5,
    }
    transform = T.Compose([T.Resize(10, BICUBIC), T.CenterCrop(8), T.ToTensor(), T.Normalize(0.5, 0.5)])
    for stated in ({"preprocess": tmp_path}, {"input_size": (8, 8), **options}):
        dataset = prepare(colour_net(), photos, **stated).dataset
        assert_preprocessed_as(dataset, transform)
        assert dataset.assumed == ("colour",)


def test_an_architectures_preprocessing_is_only_assumed_for_other_weights(photos, tmp_path):
    torch.save(timm.create_model("test_resnet.r160_in1k", num_classes=3).state_dict(), tmp_path / "w.pt")
    dataset = prepare(
        "timm:test_resnet.r160_in1k", photos, weights=tmp_path / "w.pt", input_size=(32, 32)
    ).dataset
    assert any(
        "assumed: --resize-mode crop --crop-fraction 0.95 --interpolation bilinear" in one
        for one in dataset.notes
    )


def test_timms_crop_mode_is_followed():
    net = nn.Identity()
    net.pretrained_cfg = {"input_size": (3, 8, 8), "crop_mode": "squash", "crop_pct": 1.0}
    assert zoo.timm_settings(net)["resize"] == "stretch"


@pytest.mark.parametrize(
    "kept",
    [{"class_to_idx": {"a": 2, "b": 0, "c": 1}}, {"hyper_parameters": {"class_names": ["B", "C", "A"]}}],
)
def test_a_checkpoints_classes_order_the_folders(tmp_path, kept):
    torch.save({"model": colour_net().state_dict(), **kept}, tmp_path / "w.pt")
    dataset = prepare(
        colour_net(), class_folders(tmp_path / "data", "bca"), weights=tmp_path / "w.pt"
    ).dataset
    inputs, labels = whole(dataset.train)
    assert (labels == inputs[0].mean((2, 3)).argmax(1)).all()


@pytest.mark.parametrize(
    ("name", "text"),
    [("c.txt", "\ufeffb\r\nc \r\n\r\na"), ("c.json", '{"id2label": {"2": "a", "0": "b", "1": "c"}}')],
)
def test_a_file_of_classes(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    data = class_folders(tmp_path / "data", "abc")
    assert prepare(colour_net(), data, classes=[str(tmp_path / name)]).dataset.classes == ("b", "c", "a")
    with pytest.raises(InputError, match="has 2 names, but the model has 3"):
        prepare(colour_net(), data, classes=["a,b"])


@pytest.mark.parametrize("sigmoid", [False, True])
def test_one_output_is_a_logit_or_a_probability_in_every_batch(sigmoid):
    net = nn.Sequential(nn.Linear(1, 1), nn.Sigmoid() if sigmoid else nn.Identity())
    net[0].weight.data.fill_(1), net[0].bias.data.zero_()
    x = np.linspace(-3, 3, 200, dtype=np.float32)[:, None]
    near = np.linspace(0.1, 0.4, 9, dtype=np.float32)[:, None]  # Logits that look like probabilities.
    dataset = prepare(net, ((x, x[:, 0] > 0), (near, near[:, 0] > 0))).dataset
    score = tasks.evaluate(
        lambda arrays: [net(torch.tensor(arrays[0])).detach().numpy()], dataset.val, dataset.task
    )
    assert score.value == 100 and dataset.task.probabilities == sigmoid


def project(folder, width, blocks):
    (folder / blocks).parent.mkdir(parents=True, exist_ok=True)
    (folder / blocks).write_text(f"WIDTH = {width}\n")
    module = blocks.removesuffix(".py").replace("/", ".")
    (folder / "net.py").write_text(
        f"from torch import nn\ndef create():\n    from {module} import WIDTH\n    return nn.Conv2d(3, WIDTH, 1)\n"
    )
    return f"{folder}/net.py:create"


@pytest.mark.parametrize("blocks", ["blocks.py", "parts/sizes.py"])
def test_each_project_gets_its_own_modules(tmp_path, blocks):
    for width in (5, 7, 5):
        net = prepare_alone(project(tmp_path / str(width), width, blocks), input_size=(4, 4))
        assert net(torch.zeros(1, 3, 4, 4)).shape[1] == width


SOURCE = "from torch import nn\nclass Mine(nn.Sequential):\n    pass\ndef create():\n    return Mine(nn.Conv2d(3, 5, 1))\n"


def test_a_whole_pickled_model_finds_its_class(tmp_path, monkeypatch):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/mine.py").write_text(SOURCE)
    saving = (
        "import torch, models.mine\ntorch.save(models.mine.create(), 'a.pt')\ntorch.save(create(), 'b.pt')\n"
    )
    (tmp_path / "train.py").write_text(f"{SOURCE}if __name__ == '__main__':\n    exec({saving!r})\n")
    subprocess.run([sys.executable, "train.py"], cwd=tmp_path, check=True)
    monkeypatch.chdir(tmp_path)
    options = {"input_size": (4, 4), "allow_pickle": True}
    for net in (
        prepare_alone("a.pt", **options),
        prepare_alone("train.py:create", weights="b.pt", **options),
    ):
        assert net(torch.zeros(1, 3, 4, 4)).shape[1] == 5
    with pytest.raises(InputError, match="saved by a script that defined 'Mine'"):
        prepare_alone("b.pt", **options)


def test_a_hub_timeout_that_means_never_is_cut_to_one_that_can_be_waited_for(monkeypatch):
    monkeypatch.setattr(hub, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    prepare_alone(colour_net(), input_size=(8, 8))
    ours, theirs = socket.socketpair()
    with ours, theirs, selectors.DefaultSelector() as selector:
        selector.register(ours, selectors.EVENT_WRITE)
        assert selector.select(hub.HF_HUB_ETAG_TIMEOUT)

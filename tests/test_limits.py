"""What is too large is refused by name, in a process with little memory; and nothing is sent anywhere."""

import os
import struct
import subprocess
import sys
import zlib

import numpy as np
import onnx
import pytest
import torch

from edgeprune import models
from edgeprune.data import npz, store
from edgeprune.errors import InputError
from tests.data.samples import class_folders, noise, opened, whole
from tests.graph.builders import conv, exported, images


def capped(*words, cwd):
    """Too little memory to hold any of the inputs below."""
    resource = pytest.importorskip("resource")
    return subprocess.run(
        [sys.executable, "-m", "edgeprune", *map(str, words)],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30)),
        env={**os.environ, "OMP_NUM_THREADS": "1"},
        cwd=cwd,
        capture_output=True,
        text=True,
    )


@pytest.mark.parametrize(
    "name, words, cause",
    [
        ("edgeprune.toml", (), "1 MB"),
        ("big.onnx", ("--model", "big.onnx", "--data", "digits"), "2 GiB"),
        ("big.json", ("--model", "timm:resnet18", "--data", "big.json"), "1 GiB"),
    ],
)
def test_a_huge_file_is_refused_unread(tmp_path, name, words, cause):
    with (tmp_path / name).open("wb") as file:
        file.truncate(3 << 30)
    ended = capped("build", "--target", "jetson", *words, cwd=tmp_path)
    assert ended.returncode == 2 and cause in ended.stderr, ended.stderr


def test_a_model_over_two_gib_is_refused_before_it_is_copied():
    with pytest.raises(InputError, match=r"2\.1 GiB"):
        models.prepare(torch.nn.Linear(24000, 24000, device="meta"), "digits")


def test_a_image_over_the_limit_is_skipped_by_its_header(tmp_path):
    path = class_folders(tmp_path, "abc") / "a" / "0.png"
    data = bytearray(path.read_bytes())
    data[16:24] = struct.pack(">II", 12000, 12000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    with pytest.warns(match="decompression bomb"):
        dataset = opened(tmp_path, size=(8, 8))
        assert len(dataset.train.readable()) + len(dataset.val.readable()) == 11
    assert "128 megapixels" in " ".join(dataset.notes)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_npz_streams_and_gives_the_same_samples(tmp_path, monkeypatch, save):
    save(path := tmp_path / "set.npz", x=noise(30, 5, 4) / 255, y=np.arange(30) % 3)
    held = opened(path)
    monkeypatch.setattr(npz, "MAX_HELD_BYTES", 0)
    streamed = opened(path)
    assert isinstance(npz.read_npz(path)[0], npz.Items)
    for one, other in ((held.train, streamed.train), (held.val, streamed.val)):
        np.testing.assert_equal(tuple(whole(one)), tuple(whole(other)))
    save(path, x=noise(30, 5, 4, seed=1) / 255, y=np.arange(30) % 3)
    assert opened(path).fingerprint != streamed.fingerprint
    monkeypatch.setattr(store, "free_bytes", lambda: 100)
    with pytest.raises(InputError, match="larger disk"):
        opened(path)


def test_onnx_runtime_keeps_no_telemetry(tmp_path):
    """With telemetry on, it keeps a device id and a queue of events in the home folder."""
    onnx.save(exported(conv(3, 4), images()), tmp_path / "model.onnx")
    (home := tmp_path / "home").mkdir()
    script = "import edgeprune.graph as g; g.Runner(g.load('model.onnx'))"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env={"HOME": str(home)}, check=True)
    assert not list(home.iterdir())

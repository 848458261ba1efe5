import numpy as np
import onnx
import pytest
import torch

from edgeprune import graph
from edgeprune.errors import InputError, StageError
from tests.graph.builders import answers, conv, exported, images, run


@pytest.mark.parametrize("length", [1, 4, 7])
def test_a_fixed_batch_model_takes_any_length(length):
    layer, x = conv(3, 4), images(length)
    model = graph.export(layer, (torch.zeros(4, 3, 16, 16),), 17)
    np.testing.assert_allclose(run(model, x)[0], answers(layer, x)[0], atol=1e-5)


@pytest.mark.parametrize("axis", [1, 2])
def test_large_boxes_do_not_hide_lost_scores(axis):
    before = np.random.default_rng(0).random((2, 6, 100)) * np.array([640] * 4 + [1] * 2)[:, None]
    after = before * np.array([1] * 4 + [0] * 2)[:, None]
    with pytest.raises(StageError, match=r"quantize stage changed the outputs by 100"):
        graph.check_parity("quantize", [before.swapaxes(1, axis)], [after.swapaxes(1, axis)], tolerance=0.1)


def test_a_dead_channel_is_no_unit_of_its_own():
    before = np.random.default_rng(0).random((32, 8)) * np.array([1] * 7 + [0])
    assert graph.check_parity("export", [before], [before + 1e-6]) < 1e-5


@pytest.mark.parametrize("after", [np.full((2, 3), np.nan), np.ones((1, 3))])
def test_nan_or_another_shape_fails_parity(after):
    with pytest.raises(StageError, match="simplify"):
        graph.check_parity("simplify", [np.ones((2, 3))], [after])


@pytest.mark.parametrize("content", [b"", b"version https://git-lfs.github.com/spec/v1\n", None])
def test_a_file_that_is_no_model_is_refused(content, tmp_path):
    if content is not None:
        (tmp_path / "model.onnx").write_bytes(content)
    with pytest.raises(InputError, match=r"model\.onnx"):
        graph.load(tmp_path / "model.onnx")


def test_weights_beside_the_model_are_read_or_asked_for(tmp_path):
    layer, x = conv(3, 32), images(1)
    onnx.save(exported(layer, x), tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    model = graph.load(tmp_path / "model.onnx")
    (tmp_path / "weights").unlink()
    np.testing.assert_allclose(run(model, x)[0], answers(layer, x)[0], atol=1e-5)
    with pytest.raises(InputError, match="keep the two together"):
        graph.load(tmp_path / "model.onnx")

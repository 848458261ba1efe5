"""The local path, with the real ONNX Runtime, on this Python and on 3.6."""

import sys

import numpy as np
import onnx
import pytest

from edgeprune.device import connect, session
from edgeprune.errors import InputError
from tests.device import rigs


@pytest.fixture(scope="module", params=[lambda: sys.executable, rigs.python36], ids=["current", "3.6"])
def device(request):
    with connect(rigs.target("cpu", python=request.param())) as connected:
        yield connected


@pytest.mark.parametrize(("batch", "batch_size"), [(1, 1), (4, 1), ("n", 3)])
def test_any_number_of_samples_gives_the_same_outputs(device, tmp_path, monkeypatch, batch, batch_size):
    monkeypatch.setattr(session, "MESSAGE_BYTES", 1000)
    with device.open(rigs.save_model(tmp_path / "model.onnx", batch=batch), batch_size) as opened:
        for count in (1, 2, 4, 7, 30):
            x = rigs.samples(count)
            outputs = opened.run([np.asfortranarray(x, np.float64)])
            np.testing.assert_allclose(outputs[0], rigs.expected(x), atol=1e-5)


def test_timing_and_profile(device, model):
    with device.open(model) as opened:
        timing, layers = opened.time(3, interval_ms=1), opened.profile()
    assert len(timing.compute_ms) == 3
    assert min(timing.compute_ms) > 0
    assert any("MatMul" in layer.op and layer.precision == "fp32" for layer in layers)


def test_memory_is_the_models_not_the_harnesss(device, model, tmp_path):
    wide = rigs.save_model(tmp_path / "wide.onnx", width=1 << 17)
    with device.open(model) as small, device.open(wide) as large:
        assert small.memory_bytes() < wide.stat().st_size / 2
        assert wide.stat().st_size < large.memory_bytes() < 6 * wide.stat().st_size


def test_every_model_is_timed_even_with_no_time(device, model):
    assert [len(times) >= 2 for times in device.time_models([model] * 3, 0)] == [True] * 3


def test_bad_models_and_data_are_refused(device, model, tmp_path):
    free = onnx.load(model)
    free.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "width"
    onnx.save(free, tmp_path / "free.onnx")
    rigs.write_files(tmp_path, {"text.onnx": "hello", "model.engine": "plan"})
    for name, batch_size, cause in [
        ("absent.onnx", 1, "There is no file"),
        ("text.onnx", 1, "cannot load the model"),
        ("model.engine", 1, "is a TensorRT engine"),
        ("free.onnx", 1, "fixed size for every other axis"),
        ("model.onnx", 2, "fixed at batch 1"),
    ]:
        with pytest.raises(InputError, match=cause):
            device.open(tmp_path / name, batch_size).__enter__()
    with device.open(model) as opened, pytest.raises(InputError, match=r"\(32,\).*\(5,\)"):
        opened.run([np.zeros((2, 5))])


def test_modules_in_the_working_folder_are_not_imported(device, model, tmp_path, monkeypatch):
    monkeypatch.chdir(
        rigs.write_files(tmp_path, dict.fromkeys(("json.py", "numpy.py"), "raise SystemExit(9)"))
    )
    with device.open(model.relative_to(tmp_path)) as opened:
        assert opened.inputs == [("x", (1, rigs.WIDTH), "float32")]

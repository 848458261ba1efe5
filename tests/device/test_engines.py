"""The TensorRT path: on each release's double, on the real TensorRT-RTX builder, and on any GPU."""

import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

from edgeprune.device import connect
from edgeprune.errors import DeviceError, InputError
from tests.device import rigs

RELEASES = ["8.2", "8.5", "8.6", "10.3", "10.13", "11.0"]


def build(target, model):
    engine = model.with_suffix(".engine")
    with connect(target) as device:
        device.build_engine(model, engine)
    return rigs.built_with(engine)


@pytest.mark.parametrize(("version", "name"), [*((each, "nvidia-gpu") for each in RELEASES), ("1.7", "rtx")])
def test_every_release_builds_runs_times_and_profiles(tmp_path, version, name):
    model, engine = rigs.save_model(tmp_path / "model.onnx", batch="n"), tmp_path / "model.engine"
    x = rigs.samples(6)
    with connect(rigs.on_double(tmp_path, version, name, changes={"workspace_mb": 64})) as device:
        device.build_engine(model, engine, batch_size=4)
        with device.open(model, batch_size=4) as session:
            np.testing.assert_allclose(session.run([x])[0], rigs.expected(x), atol=1e-5)
            timing, layers, memory = session.time(2), session.profile(), session.memory_bytes()
    assert (timing.compute_ms, timing.total_ms) == ([2.0, 2.0], [2.5, 2.5])
    assert [(each.op, each.precision, each.ms) for each in layers] == [
        ("MatMul", "fp16", 0.5),
        ("Relu", "fp16", 0.5),
    ]
    assert memory == engine.stat().st_size + 4096 + 2 * x[:4].nbytes
    settings = rigs.built_with(engine)
    assert (settings["batches"], settings["workspace"]) == ([1, 4, 4], 64_000_000)
    assert settings["flags"] == ["SPARSE_WEIGHTS"]
    assert settings["builds_timed"] == (None if name == "rtx" else 1)


def save_flagged_fp16(path):
    return rigs.save_model(path, precision="fp16")


@pytest.mark.parametrize(
    ("version", "save", "strongly_typed", "flags"),
    [
        ("8.2", save_flagged_fp16, False, ["FP16"]),
        ("8.5", rigs.save_int8, False, ["FP16", "INT8"]),
        ("8.6", rigs.save_fp16, False, ["FP16"]),
        ("10.3", rigs.save_int8, False, ["FP16", "INT8"]),
        ("10.13", rigs.save_fp16, True, []),
        ("11.0", rigs.save_int8, True, []),
    ],
)
def test_precision_follows_the_file(tmp_path, version, save, strongly_typed, flags):
    settings = build(
        rigs.on_double(tmp_path, version, DOUBLE_CAPABILITY="7.2"), save(tmp_path / "model.onnx")
    )
    assert (settings["strongly_typed"], settings["flags"]) == (strongly_typed, flags)


def test_fp16_is_never_quietly_built_as_fp32(tmp_path):
    with pytest.raises(InputError, match="leaves FP16 to a builder flag"):
        build(rigs.on_double(tmp_path, "11.0"), save_flagged_fp16(tmp_path / "model.onnx"))


def test_int8_is_refused_on_a_gpu_without_it(tmp_path):
    with pytest.raises(InputError, match="is INT8, which nvidia-gpu cannot run"):
        build(
            rigs.on_double(tmp_path, "8.6", DOUBLE_CAPABILITY="6.2"), rigs.save_int8(tmp_path / "model.onnx")
        )


def test_nodes_that_would_overflow_stay_in_fp32(tmp_path):
    model = rigs.save_int8(tmp_path / "model.onnx", fp32_nodes=["xq", "y"])
    settings = build(rigs.on_double(tmp_path, "8.5"), model)
    assert settings["fp32_layers"] == ["y"]
    assert "PREFER_PRECISION_CONSTRAINTS" in settings["flags"]


@pytest.mark.parametrize("version", ["8.2", "10.3"])
def test_outputs_come_in_the_models_order(tmp_path, model, version):
    two, x = onnx.load(model), rigs.samples(1)
    two.graph.output.append(onnx.helper.make_tensor_value_info("product", onnx.TensorProto.FLOAT, x.shape))
    onnx.save(two, model)
    with connect(rigs.on_double(tmp_path, version)) as device, device.open(model) as session:
        np.testing.assert_allclose(session.run([x]), [rigs.expected(x), x @ rigs.weights()], atol=1e-5)


def test_the_example_in_the_manual_runs(tmp_path, model):
    target, x = rigs.on_double(tmp_path, "10.3"), rigs.samples(1)
    build(target, model)
    np.save(tmp_path / "input.npy", x)
    page = (Path(__file__).parents[2] / "docs/jetson.md").read_text(encoding="utf-8")
    example = page.split("```python")[1].split("```")[0]
    printed = subprocess.check_output([target.python, "-c", example], cwd=tmp_path, text=True)
    assert int(printed) == rigs.expected(x).argmax()


def test_the_dla_is_used_only_where_there_is_one(tmp_path):
    model, changes = save_flagged_fp16(tmp_path / "model.onnx"), {"dla_core": 1, "precisions": ("fp16",)}
    settings = build(rigs.on_double(tmp_path, "10.3", changes=changes, DOUBLE_DLA_CORES=2), model)
    assert settings["dla_core"] == 1
    assert {"FP16", "GPU_FALLBACK"} <= set(settings["flags"])
    with pytest.raises(DeviceError, match="no DLA core 1"):
        build(rigs.on_double(tmp_path, "10.3", changes=changes, DOUBLE_DLA_CORES=1), model)


def test_engines_and_timings_are_reused_but_never_stale(tmp_path, model):
    first = build(rigs.on_double(tmp_path, "10.3"), model)
    assert build(rigs.on_double(tmp_path, "10.3", DOUBLE_BUILD="fails"), model) == first
    assert build(rigs.on_double(tmp_path, "10.3"), rigs.save_model(model, width=8))["builds_timed"] == 2
    assert build(rigs.on_double(tmp_path, "10.13"), model)["builds_timed"] == 1


@pytest.mark.parametrize(
    ("fault", "cause"), [("fails", "no implementation for node conv"), ("killed", "memory")]
)
def test_a_failed_build_names_its_cause_and_a_rerun_works(tmp_path, model, fault, cause):
    with pytest.raises(DeviceError, match=cause):
        build(rigs.on_double(tmp_path, "10.3", DOUBLE_BUILD=fault), model)
    assert not model.with_suffix(".engine").exists()
    assert build(rigs.on_double(tmp_path, "10.3"), model)["version"] == "10.3"


def test_an_engine_from_another_release_is_explained(tmp_path, model):
    build(rigs.on_double(tmp_path, "8.6"), model)
    with (
        connect(rigs.on_double(tmp_path, "10.3")) as device,
        pytest.raises(InputError, match="that built it"),
    ):
        device.open(model.with_suffix(".engine")).__enter__()


def test_the_real_rtx_builder_needs_no_gpu(tmp_path):
    pytest.importorskip("tensorrt_rtx")
    model = rigs.save_model(tmp_path / "model.onnx", width=4096, batch="n")
    with connect(rigs.target("rtx")) as device:
        device.build_engine(model, tmp_path / "model.engine", batch_size=4)
    assert (tmp_path / "model.engine").stat().st_size > rigs.weights(4096).nbytes


def test_the_real_rtx_parser_stands_in_for_an_absent_board(tmp_path, monkeypatch):
    pytest.importorskip("tensorrt_rtx")
    monkeypatch.setenv("EDGEPRUNE_SYSROOT", str(tmp_path))
    with connect(rigs.target("jetson")) as device:
        assert device.check(rigs.save_int8(tmp_path / "good.onnx")).startswith("TensorRT-RTX")
        with pytest.raises(InputError, match=r"(?s)cannot parse.*Det"):
            device.check(rigs.save_graph(tmp_path / "bad.onnx", [("Det", ["x"], "y")], {}))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvidia-gpu", "rtx"])
@pytest.mark.parametrize("save", [rigs.save_model, rigs.save_fp16, rigs.save_int8])
def test_a_real_engine_matches_onnx_runtime(tmp_path, name, save):
    model, x = save(tmp_path / "model.onnx"), rigs.samples(5)
    with connect(rigs.target(name)) as device:
        if not device.can_run:
            pytest.skip(device.notes[-1])
        if save is rigs.save_int8 and "int8" not in device.target.precisions:
            pytest.skip("this GPU has no INT8")
        with device.open(model) as session:
            outputs, timing, layers = session.run([x])[0], session.time(20), session.profile()
    with connect(rigs.target("cpu")) as device, device.open(model) as session:
        np.testing.assert_allclose(outputs, session.run([x])[0], atol=0.1)
    assert all(
        0 < compute <= total for compute, total in zip(timing.compute_ms, timing.total_ms, strict=True)
    )
    assert sum(layer.ms for layer in layers) > 0

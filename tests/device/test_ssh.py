import threading
import time
from pathlib import Path

import numpy as np
import pytest

from edgeprune.agent.store import file_digest
from edgeprune.device import connect, doctor
from edgeprune.errors import DeviceError, InputError
from tests.device import rigs
from tests.device.sshd import HOST, serving

WIDE = 1 << 16  # a model of 8 MB


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(tmp_path / "board", monkeypatch) as running:
        yield running


def run_on_board(model, x, **changes):
    with connect(rigs.target("cpu", **changes), HOST) as device, device.open(model) as session:
        return session.run([x])[0]


@pytest.mark.parametrize("python", [lambda: None, rigs.python36], ids=["venv", "3.6"])
def test_a_model_is_run_and_timed_through_one_login(server, model, python):
    x = rigs.samples(5)
    with connect(rigs.target("cpu", python=python()), HOST) as device:
        with device.open(model) as session:
            np.testing.assert_allclose(session.run([x])[0], rigs.expected(x), atol=1e-5)
            assert len(session.time(7).compute_ms) == 7
        assert all(device.time_models([model, model], 0.01))
    assert server.logins == 1
    assert [path.name for path in (server.folder / "cache/device").iterdir()] == [file_digest(model)]


def test_a_cut_transfer_carries_on_and_a_file_is_sent_once(server, tmp_path):
    model, x = rigs.save_model(tmp_path / "wide.onnx", WIDE), rigs.samples(1)
    size = model.stat().st_size
    server.cut_at = size * 0.7
    with pytest.raises(DeviceError, match="link to test-board dropped during 'upload'"):
        run_on_board(model, x)
    for most in (size * 0.6, size * 0.1):
        server.bytes_received = 0
        np.testing.assert_allclose(run_on_board(model, x), rigs.expected(x, WIDE), atol=1e-5)
        assert server.bytes_received < most


def test_a_link_cut_while_timing_is_named(server, model):
    with connect(rigs.target("cpu"), HOST) as device, device.open(model) as session:
        threading.Timer(0.1, server.cut).start()
        with pytest.raises(DeviceError, match="dropped during 'time'"):
            session.time(1000, interval_ms=50)


def test_a_full_disk_is_named_and_a_rerun_works(server, model):
    partial = server.folder / "cache/device" / f"{file_digest(model)}.part"
    partial.parent.mkdir(parents=True)
    partial.symlink_to("/dev/full")
    with pytest.raises(DeviceError, match="On test-board: The disk is full"):
        run_on_board(model, rigs.samples(1))
    partial.unlink()
    assert run_on_board(model, rigs.samples(1)).shape == (1, rigs.WIDTH)


def test_an_engine_is_built_on_the_detected_board_and_brought_back(server, model, tmp_path):
    target = rigs.on_double(tmp_path, "8.2", "jetson", board="jetson-nano", DOUBLE_CAPABILITY="5.3")
    with connect(target, HOST) as device:
        assert (device.target.name, device.target.opset) == ("jetson-nano", 13)
        assert device.notes == ["Found Made-up jetson-nano: JetPack 4, TensorRT 8.2.0."]
        device.build_engine(model, tmp_path / "model.engine")
    assert rigs.built_with(tmp_path / "model.engine")["version"] == "8.2"


def test_a_killed_build_is_not_taken_for_a_lost_link(server, model, tmp_path):
    target = rigs.on_double(tmp_path, "10.3", DOUBLE_BUILD="killed")
    with connect(target, HOST) as device, pytest.raises(DeviceError, match=r"killed.*memory"):
        device.build_engine(model, tmp_path / "model.engine")


def test_a_hung_build_is_ended_on_the_board_too(server, model, tmp_path):
    pid_file = tmp_path / "pid"
    variables = {"DOUBLE_BUILD": "hangs", "DOUBLE_PID_FILE": pid_file}
    with connect(rigs.on_double(tmp_path, "10.3", changes={"timeout_s": 6}, **variables), HOST) as device:
        with pytest.raises(DeviceError, match="'build' step on test-board hung"):
            device.build_engine(model, tmp_path / "model.engine")
        process = Path("/proc", pid_file.read_text())
        for _ in range(300):
            time.sleep(0.1 * process.exists())
        assert not process.exists()


def test_an_unknown_host_key_stops_the_connection(server, model):
    (server.folder / "known_hosts").write_text("")
    with pytest.raises(DeviceError, match=r"(?s)Cannot reach test-board.*Host key verification failed"):
        run_on_board(model, rigs.samples(1))


def test_a_host_that_is_another_device_is_refused(server):
    with pytest.raises(InputError, match="not the device that jetson-nano names"):
        connect(rigs.target("jetson-nano"), HOST).__enter__()


def test_paths_stay_text(server, tmp_path):
    marker = tmp_path / "ran"
    model = rigs.save_model(tmp_path / "-o é $(exit 1); 'a\".onnx")
    assert run_on_board(model, rigs.samples(1)).shape == (1, rigs.WIDTH)
    with pytest.raises(DeviceError, match="no Python on test-board"):
        run_on_board(model, rigs.samples(1), python=f"python3; touch {marker}")
    assert not marker.exists()


@pytest.mark.parametrize("host", ["", "-oProxyCommand=true", "me@-v", "a b", "a;b", "$(true)", "a\n", "a:22"])
def test_a_host_name_cannot_be_an_option_or_a_command(server, host):
    with pytest.raises(InputError, match="is not a host"):
        doctor(host=host)
    assert server.logins == 0


def test_doctor_gives_the_command_for_a_missing_package(server, tmp_path):
    hidden = rigs.write_files(tmp_path / "hidden", {"numpy.py": "raise ImportError('no numpy')"})
    script = Path(rigs.interpreter(tmp_path, PYTHONPATH=hidden))
    script.replace(server.folder / ".venvs/edgeprune/bin/python3")
    assert (
        doctor("cpu", HOST)
        .lacks[0]
        .fix.endswith(".venvs/edgeprune/bin/python -m pip install --upgrade numpy")
    )
    with pytest.raises(DeviceError, match="no usable numpy"):
        connect(rigs.target("cpu"), HOST).__enter__()

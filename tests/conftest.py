import gc
import os
import subprocess
import sys

import pytest


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="Fail a test that skips, unless it needs a GPU.")
    parser.addoption("--floors", action="store_true", help="Install the harness with its lowest versions.")


def pytest_collection_finish():
    """Importing torch leaves a million objects, which every full collection would otherwise walk."""
    gc.freeze()


def pytest_unconfigure():
    """Triton lists as leaks whatever is still frozen at exit."""
    gc.unfreeze()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("--no-skips") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True, scope="session")
def _private_cache(tmp_path_factory):
    os.environ["EDGEPRUNE_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def agent_double(monkeypatch):
    """Makes a build's measurements quick and repeatable (see tests/agent_double.py), and its calibration short."""
    from edgeprune.deploy import deployer
    from edgeprune.report import gathering
    from tests.agent_double import use_agent_double

    use_agent_double(monkeypatch)
    monkeypatch.setattr(gathering, "MEASURING_SECONDS", 0.01)
    monkeypatch.setattr(deployer, "CALIBRATION_SAMPLES", 48)


@pytest.fixture
def on_the_cpu(monkeypatch):
    """Keeps training off any GPU, which has larger batches, replays steps unseen, and may not repeat to the bit."""
    import torch

    from edgeprune.training.hardware import best_device

    best_device.cache_clear()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_available", lambda: False)
        best_device()
    yield
    best_device.cache_clear()


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs the command line in `tmp_path`, and in this process: a new one takes seconds to import torch."""
    from edgeprune import cli

    def run(*words):
        monkeypatch.setattr(sys, "argv", ["edgeprune", *map(str, words)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return subprocess.CompletedProcess(words, ended.value.code, *capsys.readouterr())

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture(scope="session")
def trained():
    from tests.nets import trained_classifier

    return trained_classifier()


@pytest.fixture(scope="session")
def stripes_file(tmp_path_factory):
    import numpy as np

    from tests.nets import stripes

    path = tmp_path_factory.mktemp("data") / "stripes.npz"
    np.savez(path, **dict(zip("xy", stripes(1000), strict=True)))
    return path

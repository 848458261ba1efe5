import json
import os
import shlex
import subprocess
import sys

import onnx
import pytest

from edgeprune.device import write_bundle
from edgeprune.errors import InputError
from tests.device import rigs


def run_elsewhere(tmp_path, model, target, python):
    """Write a bundle, move it, lose the original model, and run its command."""
    command = shlex.split(write_bundle(tmp_path / "out" / "a bundle", model, target))
    board = (tmp_path / "out").rename(tmp_path / "board")
    model.unlink()
    environment = {"PATH": os.defpath, "HOME": str(board)}
    done = subprocess.run([python, *command[1:]], cwd=board, env=environment, capture_output=True, text=True)
    return done, board / "a bundle"


def test_a_cpu_bundle_runs_where_edgeprune_is_not_installed(tmp_path, model):
    done, bundle = run_elsewhere(tmp_path, model, rigs.target("cpu"), rigs.python36())
    assert done.returncode == 0, done.stderr
    results = json.loads((bundle / "results.json").read_text())
    assert f"p50 {results['compute']['p50_ms']:.3f} ms" in done.stdout
    assert results["device"]["python"].startswith("3.6")


def test_a_jetson_bundle_builds_its_engine(tmp_path):
    model = rigs.save_model(tmp_path / "model.onnx", precision="fp16")
    target = rigs.on_double(tmp_path, "8.2", "jetson-nano", board="jetson-nano")
    done, bundle = run_elsewhere(tmp_path, model, target, target.python)
    assert done.returncode == 0, done.stderr
    assert rigs.built_with(bundle / "model.engine")["flags"] == ["FP16"]


def test_a_bundle_refuses_another_device(tmp_path, model):
    python = rigs.interpreter(tmp_path, sys.executable, EDGEPRUNE_SYSROOT=tmp_path)
    done, bundle = run_elsewhere(tmp_path, model, rigs.target("jetson-nano"), python)
    assert done.returncode == 2
    assert "This bundle is for jetson-nano" in done.stderr
    assert not (bundle / "results.json").exists()


def test_a_model_without_its_weights_is_not_bundled(tmp_path, model):
    onnx.save(onnx.load(model), model, save_as_external_data=True)
    with pytest.raises(InputError, match="weights in another file"):
        write_bundle(tmp_path / "bundle", model, rigs.target("cpu"))

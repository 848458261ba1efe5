"""The two commands, end to end, where the training libraries cannot be imported."""

import json
import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper
from PIL import Image

from tests.harness.conftest import write_classifier

ABSENT = (
    "torch",
    "torchvision",
    "timm",
    "sklearn",
    "matplotlib",
    "jinja2",
    "onnxscript",
    "onnxsim",
    "onnx_ir",
)


@pytest.fixture
def edgeprune(tmp_path):
    """Modules that refuse to load hide the real ones, from the agent's processes too."""
    hiding = tmp_path / "hiding"
    hiding.mkdir()
    for name in ABSENT:
        (hiding / f"{name}.py").write_text(f"raise ModuleNotFoundError('{name} is not installed')")

    def python(code, *arguments):
        environment = {**os.environ, "PYTHONPATH": str(hiding)}
        command = [sys.executable, "-c", code, *arguments]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)

    assert "torch is not installed" in python("import torch").stderr
    return lambda line: python("from edgeprune.cli import main; main()", *line.split())


@pytest.fixture
def images(tmp_path):
    """Three classes of plain colour, and a model that picks the brightest channel."""
    for label in range(3):
        folder = tmp_path / "images" / "abc"[label]
        folder.mkdir(parents=True)
        for n in range(4):
            Image.new("RGB", (8, 8), tuple(np.eye(3, dtype=int)[label] * (250 - n))).save(folder / f"{n}.png")
    nodes = [
        helper.make_node("GlobalAveragePool", ["x"], ["mean"]),
        helper.make_node("Flatten", ["mean"], ["y"]),
    ]
    ends = [
        [helper.make_tensor_value_info(name, 1, shape)]
        for name, shape in (("x", [1, 3, 8, 8]), ("y", [1, 3]))
    ]
    graph = helper.make_graph(nodes, "colour", *ends)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    onnx.save(model, tmp_path / "[red].onnx")


def test_bench_then_gate_with_data(edgeprune, images, tmp_path):
    done = edgeprune("bench [red].onnx --target cpu --data images --seconds 0.1 --profile --json old.json")
    assert done.returncode == 0, done.stderr
    assert all(text in done.stdout for text in ("[red].onnx on cpu", "p99", "100.00 points", "AveragePool"))
    done = edgeprune(
        "gate [red].onnx --target cpu --data images --baseline old.json --max-drop 0 "
        "--max-latency-ms 10000 --junit gate.xml --markdown gate.md --json gate.json"
    )
    assert done.returncode == 0, done.stderr
    assert 'tests="2" failures="0"' in (tmp_path / "gate.xml").read_text()
    assert (tmp_path / "gate.md").read_text().startswith("### Gate passed")
    assert json.loads((tmp_path / "gate.json").read_text())["format"] == 1


def test_a_far_slower_model_exits_with_1(edgeprune, tmp_path):
    write_classifier(tmp_path / "old.onnx")
    write_classifier(tmp_path / "new.onnx", layers=40, width=256)
    done = edgeprune("gate new.onnx --target cpu --baseline old.onnx --max-slowdown 5")
    assert (done.returncode, done.stdout.split(":")[0]) == (1, "Gate failed")


def test_no_limit_exits_with_2(edgeprune, tmp_path):
    write_classifier(tmp_path / "new.onnx")
    done = edgeprune("gate new.onnx --target cpu")
    assert done.returncode == 2
    assert "needs a limit" in done.stderr

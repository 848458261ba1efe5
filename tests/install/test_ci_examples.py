"""The hosted examples of docs/ci/, with their commands read from the files and run as a runner would.

The runner has Python 3.10, the oldest that the harness allows.
"""

import os
import shutil
import subprocess
from xml.etree import ElementTree

import onnx
import pytest
import torch
import yaml
from onnx import numpy_helper
from torch import nn

import edgeprune
from tests.data.samples import class_folders
from tests.data.scenes import YoloDouble, as_yolo
from tests.install.harness import HARNESS, ROOT, harness_modules, python310_folder

pytestmark = pytest.mark.installs


def example(name):
    return yaml.safe_load((ROOT / "docs/ci" / name).read_text())


class Repository:
    """A user's project, and the runner's shell in its checkout. Nothing of this environment's Python is on its path."""

    def __init__(self, folder, constraints):
        self.folder, self.summary = folder, folder / "summary.md"
        self.variables = {"EDGEPRUNE_SOURCE": str(ROOT / "distributions/harness"), "GATE_DATA": ""}
        (folder / "constraints.txt").write_text("\n".join(constraints))
        self.runner = {
            "PATH": f"{python310_folder()}{os.pathsep}{os.environ['PATH']}",
            "PIP_NO_COMPILE": "0",
            "PIP_CONSTRAINT": str(folder / "constraints.txt"),
        }

    def shell(self, script, **variables):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith("PYTHON")}
        environment = inherited | self.runner | variables
        return subprocess.run(
            ["bash", "-e", "-c", script], cwd=self.folder, env=environment, capture_output=True, text=True
        )

    def step(self, name):
        steps = example("github-hosted.yml")["jobs"]["gate"]["steps"]
        (step,) = (step for step in steps if step.get("name") == name)
        variables = {
            key: self.variables[value.removeprefix("${{ vars.").removesuffix(" }}")]
            for key, value in step.get("env", {}).items()
        }
        return self.shell(step["run"], GITHUB_STEP_SUMMARY=str(self.summary), **variables)

    def check_out(self, change, base):
        """What the two checkout actions leave: the change, and its target branch in base/."""
        assert self.shell("rm -rf deploy base gate.xml gate.md summary.md && mkdir base").returncode == 0
        shutil.copytree(change, self.folder / "deploy")
        if base:
            shutil.copytree(base, self.folder / "base/deploy")

    def verdict(self, ended):
        """The exit code, how many limits were checked, and the names of the broken ones."""
        assert (self.folder / "gate.xml").exists(), ended.stdout + ended.stderr
        root = ElementTree.parse(self.folder / "gate.xml")
        broken = [case.get("name") for case in root.findall(".//testcase[failure]")]
        return ended.returncode, len(root.findall(".//testcase")), broken

    def gate(self, change, base, data):
        self.variables["GATE_DATA"] = str(data)
        self.check_out(change, base)
        return self.verdict(self.step("Gate"))


@pytest.fixture(scope="module")
def repository(tmp_path_factory, pytestconfig):
    floors = [line.replace(">=", "==") + ".*" for line in HARNESS["dependencies"]]
    repository = Repository(
        tmp_path_factory.mktemp("repository"), floors if pytestconfig.getoption("--floors") else []
    )
    ended = repository.step("Install edgeprune without torch")
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return repository


def classifier(width):
    """Picks the brightest colour. The width only costs time."""
    net = nn.Sequential(
        nn.Conv2d(3, width, 1), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(width, 3)
    )
    for parameter in net.parameters():
        nn.init.zeros_(parameter)
    net[0].weight.data[:3, :, 0, 0] = net[4].weight.data[:, :3] = torch.eye(3)
    return net


def deploy_folder(folder, model, data, **options):
    options |= {"target": "cpu", "ratio": 0, "precision": "fp32", "out": folder / "build"}
    built = edgeprune.build({}, model=model, data=data, **options).folder
    (deploy := folder / "deploy").mkdir()
    for name in ("model.onnx", "preprocess.json"):
        shutil.copy(built / name, deploy)
    return deploy


def swap_red_and_green(path):
    model = onnx.load(path)
    first = next(node for node in model.graph.node if node.op_type == "Conv")
    (weights,) = (tensor for tensor in model.graph.initializer if tensor.name == first.input[1])
    weights.CopyFrom(numpy_helper.from_array(numpy_helper.to_array(weights)[:, [1, 0, 2]], weights.name))
    onnx.save(model, path)


def test_the_install_is_whole_and_says_what_needs_torch(repository):
    assert "No module named 'torch'" in repository.shell(".gate/bin/python -c 'import torch'").stderr
    ended = repository.shell(".gate/bin/edgeprune targets; .gate/bin/edgeprune doctor --target cpu")
    assert ended.returncode == 0 and "jetson-orin-nano" in ended.stdout, ended.stderr
    for words in ("demo", "build --model net.py:create --data photos --target cpu"):
        ended = repository.shell(f".gate/bin/edgeprune {words}")
        assert ended.returncode == 2 and "pip install ." in ended.stderr and "Traceback" not in ended.stderr
    assert not list(repository.folder.glob("edgeprune-*/*"))


def test_every_module_of_the_harness_loads_on_python_3_10(repository):
    assert repository.shell(".gate/bin/python --version").stdout.startswith("Python 3.10.")
    # The agent's modules load the board's own libraries, and other tests run them on 3.6.
    modules = [module for module in harness_modules() if not module.startswith("edgeprune.agent.")]
    ended = repository.shell(f".gate/bin/python -c 'import {', '.join(modules)}'")
    assert ended.returncode == 0, ended.stderr


def test_the_harness_packages_and_times_a_detector(repository, tmp_path, agent_double):
    data = as_yolo(tmp_path / "data", 24) / "data.yaml"
    deploy_folder(tmp_path, YoloDouble(8), data)
    ended = repository.shell(
        f".gate/bin/edgeprune package {tmp_path}/build --for app --frames 72x128 --out {tmp_path}/app\n"
        f".gate/bin/edgeprune bench {tmp_path}/app --target cpu --seconds 0.1 --data {data}"
    )
    assert ended.returncode == 0 and "mAP" in ended.stdout, ended.stdout + ended.stderr


def test_github_passes_a_first_classifier_and_a_faster_one(repository, tmp_path, agent_double):
    data = class_folders(tmp_path / "data", "abc", 20)
    slow, fast = (deploy_folder(tmp_path / str(n), classifier(n), data, input_size=32) for n in (512, 8))
    assert repository.gate(slow, None, data) == (0, 1, [])
    assert repository.gate(fast, slow, data) == (0, 3, [])


def test_github_fails_a_faster_detector_that_confuses_its_classes(repository, tmp_path, agent_double):
    data = as_yolo(tmp_path / "data", 24) / "data.yaml"
    slow, fast = (deploy_folder(tmp_path / str(n), YoloDouble(n), data) for n in (512, 8))
    swap_red_and_green(fast / "model.onnx")
    assert repository.gate(fast, slow, data) == (1, 3, ["accuracy drop"])
    assert repository.step("Add to the job summary").returncode == 0
    assert "Gate failed" in repository.summary.read_text()


def test_gitlab_fetches_its_baseline_and_fails_a_slower_model(repository, tmp_path, agent_double):
    data = class_folders(tmp_path / "data", "abc", 20)
    slow, fast = (deploy_folder(tmp_path / str(n), classifier(n), data, input_size=32) for n in (512, 8))
    repository.check_out(fast, None)
    base = repository.shell(
        "git init -q && git remote add origin . && git add -f deploy && "
        "git -c user.name=test -c user.email=test@localhost commit -qm Base && git rev-parse HEAD"
    ).stdout.strip()
    repository.check_out(slow, None)
    script = "\n".join(example("gitlab-hosted.yml")["latency-gate"]["script"])
    variables = {
        "EDGEPRUNE_SOURCE": repository.variables["EDGEPRUNE_SOURCE"],
        "CI_MERGE_REQUEST_DIFF_BASE_SHA": base,
    }
    assert repository.verdict(repository.shell(script, **variables)) == (1, 2, ["slowdown"])

"""What a device lacks for a target, and the command that fixes each lack."""

import shlex
import sys

from pydantic import BaseModel

from edgeprune.device.facts import Facts, numbers
from edgeprune.device.link import VENV
from edgeprune.target import Target

OLDEST_TENSORRT = (8, 2)


class Lack(BaseModel):
    problem: str
    fix: str


def lacks(target: Target, facts: Facts, remote: bool) -> list[Lack]:
    """Everything that stops the target's models from running on this device."""
    if not facts.fits(target):
        choice = "--target jetson" if facts.is_jetson and target.device_tree else "--host with that device"
        return [Lack(problem=f"{facts.name} is not the device that {target.name} names", fix=f"use {choice}")]
    found = [
        Lack(
            problem=f"there is no usable {name.replace('gpu', 'GPU')} ({reason})",
            fix=_fix(name, target, facts, remote),
        )
        for name, reason in facts.errors.items()
    ]
    version = facts.versions.get("tensorrt")
    if version and numbers(version) < OLDEST_TENSORRT:
        fix = "install JetPack 4.6.1 or later" if facts.is_jetson else _fix("tensorrt", target, facts, remote)
        found.append(Lack(problem=f"TensorRT {version} is older than 8.2", fix=fix))
    if facts.gpu and target.dla_core is not None and target.dla_core >= facts.gpu.dla_cores:
        problem = f"there is no DLA core {target.dla_core} (TensorRT sees {facts.gpu.dla_cores})"
        found.append(Lack(problem=problem, fix="take dla_core out of the target file"))
    return found


def _fix(name: str, target: Target, facts: Facts, remote: bool) -> str:
    if name == "gpu":
        if facts.is_jetson:
            return "sudo usermod -aG video,render $USER, and log in again"
        return "install NVIDIA's driver until nvidia-smi lists a GPU, or use --host"
    if facts.is_jetson and name == "tensorrt":  # PyPI's does not install on a Jetson
        return "sudo apt install python3-libnvinfer (a venv needs --system-site-packages to see it)"
    if facts.is_jetson and name == "numpy":
        return "sudo apt install python3-numpy"
    steps = ["sudo apt install python3-venv python3-dev"] if remote else []
    python = target.python or shlex.quote(sys.executable)
    if remote and not target.python:
        steps.append(f"python3 -m venv --system-site-packages ~/{VENV}")
        python = f"~/{VENV}/bin/python"
        steps.append(f"{python} -m pip install --upgrade pip")
    # pycuda is compiled as it is installed, and JetPack leaves the CUDA compiler off the path.
    compiler = "PATH=/usr/local/cuda/bin:$PATH " if name == "pycuda" else ""
    return " && ".join([*steps, f"{compiler}{python} -m pip install --upgrade {name.replace('_', '-')}"])

"""Two processes on gloo, against one."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from edgeprune import models, network
from edgeprune.records import read_report

# The lone process and the two ranks are forked from one that has its imports done, since those take seconds.
WORK = """
import os, sys, torch, numpy as np
from edgeprune import models
from edgeprune.pipeline import launch
from edgeprune.prune.channels import analyse
from edgeprune.prune.statistics import gather
from edgeprune.recipe import Training
from edgeprune.training import hardware, optimizer, distributed
from edgeprune.training.objective import TrainingConfig
from edgeprune.training.teacher import Teacher
from edgeprune.training.loop import Length, fit
from edgeprune.training.augmentation import Augmentation, AugmentationPolicy

hardware.fast_dtype = lambda device: torch.float32
optimizer.Soap.step = lambda self: [p.data.sub_(0.01 * p.grad) for p in self.param_groups[0]["params"]]
subject, job = models.prepare(sys.argv[1], sys.argv[2]), Training(model=None, data=None)
net, task, split = subject.model, subject.dataset.task, subject.dataset.train.sample(64, 0)

def lead():
    teacher = distributed.replicated(Teacher, net, task, split, 2)
    config = TrainingConfig(task, teacher.split, AugmentationPolicy(), 16 // distributed.size(), teacher, 0.5)
    trained = fit(net, config, Length(epochs=2), 0.01, 0).net
    found = distributed.together(gather, net, analyse(net), [], distributed.Shared(split, 4), teacher.match.probe)
    results = {name: tensor - net.state_dict()[name] for name, tensor in trained.named_parameters()}
    results |= {name: one.covariance for name, one in found.layers.items()}
    results |= {"memory": teacher.recalled(np.arange(64), Augmentation())[0]}
    torch.save(results, f"{sys.argv[3]}/{distributed.size()}.pt")

def work(rank, size):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(size))
    if size > 1:
        torch.distributed.init_process_group("gloo", f"file://{sys.argv[3]}/store", rank=rank, world_size=size)
    launch.run(job, subject.dataset, None if launch.helps(job.distributed) else lead)

for size in (1, 2):
    torch.multiprocessing.start_processes(work, (size,), size, start_method="fork")
"""


def run(*words, processes, **variables):
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node", processes, "--rdzv-backend=c10d"]
    torchrun += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    ended = subprocess.run(
        list(map(str, [sys.executable, *torchrun * (processes > 1), *words])),
        env={
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
            **variables,
        },
        capture_output=True,
        text=True,
    )
    assert ended.returncode == 0, ended.stderr
    return ended.stdout


@pytest.fixture
def saved(trained, stripes_file, tmp_path):
    network.save(models.prepare(trained, stripes_file).model, tmp_path / "net")
    return tmp_path / "net"


def test_two_processes_train_and_gather_as_one_does(saved, stripes_file, tmp_path):
    (script := tmp_path / "work.py").write_text(WORK)
    run(script, saved, stripes_file, tmp_path, processes=1, CUDA_VISIBLE_DEVICES="")  # CUDA cannot fork.
    one, two = (torch.load(tmp_path / f"{processes}.pt") for processes in (1, 2))
    assert one.keys() == two.keys() and all(tensor.any() for tensor in one.values())
    for name in one:
        assert (one[name] - two[name]).norm() < 1e-3 * one[name].norm(), name


def test_a_build_under_torchrun_gives_one_result(saved, stripes_file, tmp_path):
    options = (
        "--model",
        saved,
        "--data",
        stripes_file,
        "--target",
        "jetson",
        "--ratio",
        0.5,
        "--epochs",
        2,
    )
    said = run("-m", "edgeprune", "build", *options, "--out", tmp_path / "out", processes=2)
    report = read_report(Path(tmp_path / "out"))
    assert said.count("The results are in") == 1
    assert report.final.accuracy.value > 95 and report.final.macs < report.baseline.macs

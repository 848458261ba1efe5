"""What feeds a GPU, run on the CPU as its double: the same batches by every path, and no wait within a step."""

import sys
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from edgeprune import graph, models, quantize
from edgeprune.graph.parity import relative_error
from edgeprune.quantize import passes
from edgeprune.training import hardware, loop, optimizer
from edgeprune.training.feeding import Feed
from edgeprune.training.objective import Objective, TrainingConfig
from edgeprune.training.onnx_module import scoring_runner
from edgeprune.training.teacher import Teacher
from tests.data.samples import class_folders, noise, opened, save
from tests.data.scenes import YoloDouble, as_yolo
from tests.graph.builders import CPU, ORIN, exported, images
from tests.models.nets import colour_net
from tests.quantize.nets import mobile, residual, tokens

# On CUDA these wait for the device: they return a value, a shape or an error that depends on its results.
WAITING_OPS = (
    "_local_scalar_dense nonzero masked_select equal _unique2 _linalg_eigh _linalg_check_errors".split()
)
WAITING_CALLS = "cpu cuda numpy tolist item new_tensor __array__".split()


@pytest.fixture(params=[0, 1 << 30], ids=["streamed", "resident"])
def gpu_double(request, monkeypatch):
    monkeypatch.setattr(hardware, "is_accelerated", lambda: True)
    monkeypatch.setattr(hardware, "spare_bytes", lambda: request.param)
    return request.param


@contextmanager
def waits():
    found = Counter()

    class Ops(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name = op.overloadpacket.__name__
            masks = name == "index" and any(getattr(one, "dtype", None) == torch.bool for one in args[1])
            found.update([name] * (name in WAITING_OPS or masks))
            return op(*args, **kwargs or {})

    class Calls(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            name, kwargs = function.__name__, kwargs or {}
            moves = name in ("to", "tensor") and any(
                isinstance(one, torch.device) for one in (*args, *kwargs.values())
            )
            # torch's own code calls `to` on tensors that are there already, which copies nothing.
            moves = moves and not sys._getframe(1).f_globals["__name__"].startswith("torch")
            found.update([name] * (name in WAITING_CALLS or (moves and not kwargs.get("non_blocking"))))
            return function(*args, **kwargs)

    with Calls(), Ops():
        yield found


def test_the_counter_sees_each_kind_of_wait():
    x = torch.ones(3)
    with waits() as found:
        bool(x[0]), x[x > 0], x.to(torch.device("cpu")), x.numpy(), torch.linalg.eigh(x.diag())
    assert found.keys() >= {"_local_scalar_dense", "index", "to", "numpy", "_linalg_eigh"}


def subject_of(task, root):
    if task == "detection":
        return models.prepare(YoloDouble(), as_yolo(root))
    if task == "classification":
        return models.prepare(colour_net(), class_folders(root, "abc", 12), mean=0, std=1)
    for n in range(12):
        save(root / f"images/{n}.png", noise(8, 8, 3, seed=n))
        save(root / f"masks/{n}.png", noise(8, 8, seed=n) % 3)
    return models.prepare(
        nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1)), root, mean=0, std=1
    )


@pytest.mark.parametrize("gpu_double", [1 << 30], indirect=True)
@pytest.mark.parametrize("task", ["classification", "segmentation", "detection"])
@pytest.mark.parametrize("strong", [False, True])
def test_no_training_step_waits_for_the_device(gpu_double, tmp_path, monkeypatch, task, strong):
    monkeypatch.setattr(optimizer, "REBASE_EVERY", (2, 2))
    subject = subject_of(task, tmp_path)
    net, dataset = subject.model, subject.dataset
    teacher = Teacher(net, dataset.task, dataset.train, 2)
    config = TrainingConfig(
        dataset.task,
        teacher.split,
        teacher.policy,
        4,
        teacher,
        0.5 if teacher.uses_labels else 1,
        strong=strong,
    )
    objective, counts = Objective(net, config), []
    with waits() as found:
        loop.descend(
            objective, config, loop.Length(steps=(5,)), 0.01, 0, lambda _: counts.append(found.copy())
        )
    assert counts[0] and counts[-1] == counts[0]


@pytest.mark.parametrize("task", ["classification", "segmentation"])
def test_every_path_gives_the_hosts_batches(gpu_double, tmp_path, task):
    subject_of(task, tmp_path)
    split = opened(
        tmp_path, (3, 8, 8) if task == "segmentation" else (3,), mean=(0.1, 0.2, 0.3), std=0.4
    ).train
    random, feed = np.random.default_rng(0), Feed(split, True)
    order = [random.choice(len(split), 3, replace=False) for _ in range(12)]
    for indices, fed in zip(order, feed.batches(order), strict=True):
        inputs, labels = split.batch(indices)
        np.testing.assert_allclose(fed.inputs[0].cpu(), inputs[0], atol=1e-6)
        np.testing.assert_array_equal(fed.labels.cpu(), labels)
    assert feed._holds(order[0]) == bool(gpu_double)


@pytest.mark.parametrize("scaled", [False, True])
def test_a_step_that_overflows_changes_no_weight(scaled):
    torch.manual_seed(0)
    net, scaler = nn.Linear(4, 3), torch.amp.GradScaler("cpu", enabled=scaled)
    soap, moved = optimizer.Soap(net.parameters()), []
    for factor in (1, torch.inf, 1):
        soap.param_groups[0]["lr"], before = 0.1, net.weight.detach().clone()
        soap.zero_grad()
        scaler.scale(net(torch.randn(8, 4)).square().mean() * factor).backward()
        scaler.step(soap)
        scaler.update()
        moved.append(not torch.equal(net.weight, before))
    assert moved == [True, False, True] and net.weight.isfinite().all()


@pytest.mark.parametrize("gpu_double", [0], indirect=True)
@pytest.mark.parametrize("make, target", [(residual, ORIN), (mobile, CPU), (tokens, ORIN)])
def test_a_gpu_scores_int8_as_onnx_runtime_simulates_it(gpu_double, make, target):
    torch.manual_seed(0)
    x = images(8)
    prepared = passes.prepare(model := exported(make(), x), target)
    rounded = quantize.simulated(
        passes.quantize(prepared, target, quantize.calibrate(model, target, lambda: [[x]]))
    )
    run = scoring_runner(rounded, [x[:1]])
    exact, wanted = (graph.Runner(one)([x]) for one in (prepared, rounded))
    assert not isinstance(run, graph.Runner)
    assert relative_error(wanted, run([x])) < 0.5 * relative_error(exact, wanted)


def test_a_model_that_torch_cannot_run_is_scored_on_the_host(gpu_double):
    x = images(2)
    assert isinstance(
        scoring_runner(exported(nn.Sequential(nn.Conv2d(3, 4, 1), nn.Softplus()), x), [x]), graph.Runner
    )

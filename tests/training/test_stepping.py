"""Steps replayed as CUDA graphs, beside the same steps launched one kernel at a time."""

import copy

import pytest
import torch
from torch import nn

from edgeprune.training import hardware, optimizer, stepping
from edgeprune.training.stepping import Example, Stepper

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU"),
]
STEPS = 110


def trained(net, replayable, waits=False, refuses=False):
    """Return the loss on new samples after a training, and how often Python computed a loss."""
    net, calls = copy.deepcopy(net).cuda(), []
    torch.manual_seed(1)
    inputs = torch.randn(STEPS + 1, 64, 3, 8, 8).cuda()

    def loss(example):
        calls.append(waits and example.inputs[0].sum().item())
        if refuses and torch.cuda.is_current_stream_capturing():
            example.inputs[0].sum().item()
        return (net(*example.inputs) - example.labels[0]).square().mean()

    stepper = Stepper(loss, optimizer.Soap(net.parameters()), replayable)
    *examples, unseen = (Example([x], [x.abs()]) for x in inputs)
    for step, example in enumerate(examples):
        stepper.step(example, 0.1 * (1 - step / STEPS))
    return loss(unseen).item(), len(calls) - 1


@pytest.fixture
def net():
    torch.manual_seed(0)
    return nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.Conv2d(16, 3, 1))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_replayed_steps_learn_as_launched_ones_do(net, dtype, monkeypatch):
    for module in (hardware, optimizer, stepping):
        monkeypatch.setattr(module, "fast_dtype", lambda device: dtype)
    (launched, all_calls), (replayed, calls) = trained(net, False), trained(net, True)
    assert launched < 0.05 and replayed == pytest.approx(launched, rel=0.1)
    assert all_calls == STEPS and calls == 4


def test_a_loss_that_waits_for_the_device_is_not_replayed(net):
    loss, calls = trained(net, True, waits=True)
    assert loss < 0.05 and calls == STEPS


def test_training_goes_on_after_a_capture_fails(net):
    loss, calls = trained(net, True, refuses=True)
    assert loss < 0.05 and calls == STEPS + 1
    assert trained(net, True)[1] == 4

"""The samples and the probe that rank channels. They are on the training device, as in a build."""

from edgeprune.data import Task
from edgeprune.training.distillation import OutputMatch
from edgeprune.training.hardware import best_device


def batches(x, size):
    return [(part.to(best_device()),) for part in x.split(size)]


def probe_of(net, x):
    return OutputMatch(Task("unlabelled"), [net(x).detach().to(best_device())], 1).probe

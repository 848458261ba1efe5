"""Ranking and repair where a lost channel changes a norm's statistics or a recurrence."""

import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import network
from edgeprune.data.arrays import TableSource
from edgeprune.data.split import Split
from edgeprune.data.tables import Columns
from edgeprune.network.layers import total_macs
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.widening import with_output_projections
from edgeprune.training.refit import refit
from tests.nets import Net
from tests.prune.evidence import batches, probe_of

X = torch.randn(96, 10, 4, generator=torch.Generator().manual_seed(0))
SPLIT = Split(TableSource(Columns({"x": X.numpy()}), ["x"]), np.arange(len(X)))


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def analysis_of(net):
    probe = probe_of(net, X)
    return ImportanceAnalysis(Student.of(net), WidthLimits(1, {}), batches(X, 32), probe)


@torch.no_grad()
def errors(net, ratio):
    """The relative errors after slicing alone, with compensation, and with the refit too."""
    analysis, wanted = analysis_of(net), net(X)
    plain, student = (
        analysis.pruned(analysis.at_ratio(ratio, "local"), compensate=on) for on in (False, True)
    )
    assert total_macs(student.net) < 0.8 * total_macs(net)
    nets = plain.net, student.net, refit(student.net, net, student.kept, SPLIT)
    return [float((one(X) - wanted).norm() / (wanted - wanted.mean((0, 1))).norm()) for one in nets]


def backbone():
    def block():
        mlp = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 96), nn.GELU(), nn.Linear(96, 24))
        return Net(lambda m, x: x + m.mlp(x), mlp=mlp)

    return nn.Sequential(nn.Linear(4, 24), block(), block(), nn.LayerNorm(24))


def test_an_embedding_that_is_an_output_is_narrowed_and_projected_back():
    module = backbone()
    net = with_output_projections(network.capture(module, (X,)))
    torch.testing.assert_close(net(X), module(X))
    plain, compensated, refitted = errors(net, 0.25)
    assert refitted < compensated < plain / 2


def test_an_excluded_stream_gets_no_projection():
    net = network.capture(backbone(), (X,))
    assert total_macs(with_output_projections(net, ["0"])) == total_macs(net)


def test_a_model_that_gives_only_decisions_is_ranked_by_the_scores_behind_them():
    mlp = nn.Sequential(nn.Linear(4, 8), nn.ReLU(), nn.Linear(8, 3))
    mlp[2].weight.data[:, ::2] = 0
    net = network.capture(Net(lambda m, x: m.mlp(x).argmax(-1).float(), mlp=mlp), (X,))
    probe = probe_of(mlp, X)
    analysis = ImportanceAnalysis(Student.of(net), WidthLimits(1, {}), batches(X, len(X)), probe)
    assert analysis.pruned(analysis.at_ratio(0.5, "local")).kept["linear"].tolist() == [False, True] * 4


def test_no_projection_is_added_where_it_would_cost_what_it_saves():
    net = network.capture(nn.Sequential(nn.Linear(4, 24), nn.LayerNorm(24)), (X,))
    assert total_macs(with_output_projections(net)) == total_macs(net)


def test_a_channel_that_only_sets_a_norms_scale_is_kept():
    module = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 3))
    module[0].weight.data[5] *= 20
    module[2].weight.data[:, 5] = 0
    analysis = analysis_of(network.capture(module, (X,)))
    assert analysis.pruned(analysis.at_ratio(0.5, "local")).kept["linear"][5]


def test_a_norms_gain_makes_up_for_the_variance_that_goes():
    module = nn.Sequential(nn.Linear(4, 16), nn.LayerNorm(16), nn.Linear(16, 3))
    module[0].weight.data[8:], module[0].bias.data[8:] = 0, torch.tensor([9.0, 5.0] * 4)
    module[2].weight.data[:, 8:] = 0
    module[0].bias.data[:8] = torch.tensor([4.0, -4.0] * 4)
    plain, compensated, _ = errors(network.capture(module, (X,)), 0.5)
    assert compensated < plain / 3


@pytest.mark.parametrize("kind, both_ways", [(nn.LSTM, True), (nn.GRU, False)])
def test_a_recurrent_stack_is_repaired(kind, both_ways):
    body = kind(4, 24, 2, batch_first=True, bidirectional=both_ways)
    module = Net(lambda m, x: m.head(m.body(x)[0]), body=body, head=nn.Linear(24 * (1 + both_ways), 3))
    plain, compensated, refitted = errors(network.capture(module, (X,)), 0.5)
    assert max(compensated, refitted) < plain / 3


def test_a_unit_that_only_the_recurrence_reads_is_kept():
    body, head = nn.RNN(4, 8, batch_first=True), nn.Linear(8, 3)
    head.weight.data[:, 4:], body.weight_hh_l0.data[:] = 0, 0
    body.weight_hh_l0.data[:4, 6] = 1
    analysis = analysis_of(
        network.capture(Net(lambda m, x: m.head(m.body(x)[0]), body=body, head=head), (X,))
    )
    kept = next(iter(analysis.pruned(analysis.at_ratio(3 / 8, "local")).kept.values()))
    assert kept.nonzero().flatten().tolist() == [0, 1, 2, 3, 6]


def test_a_network_of_one_batch_size_is_ranked_and_repaired():
    mlp = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 3))
    net = network.capture(Net(lambda m, x: m.mlp(x - x.mean(0)), mlp=mlp), (X,), batch=8)
    plain, _, refitted = errors(net, 0.25)
    assert refitted < plain / 2

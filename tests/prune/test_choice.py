import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import network
from edgeprune.errors import InputError
from edgeprune.latency.cpu import CpuCost
from edgeprune.network.layers import fold_batch_norms, layer_name, layers_of, total_macs, widths_of
from edgeprune.prune import allocation
from edgeprune.prune.allocation import Allocation
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.channels import Group
from edgeprune.prune.factoring import Factoring
from edgeprune.prune.resolution import resized, working_size
from edgeprune.prune.sparsity import choose_masks, masked
from tests.nets import Net, classifier, conv
from tests.prune.evidence import batches, probe_of

X = torch.randn(64, 3, 16, 16, generator=torch.Generator().manual_seed(0))
COST = CpuCost()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


def analysised(module, criterion="obs", alignment=1, caps=None):
    net = network.capture(module, (X,))
    return ImportanceAnalysis(
        Student.of(net),
        WidthLimits(alignment, caps or {}),
        batches(X, 16),
        probe_of(net, X),
        criterion,
    )


def outputs(student):
    return {layer_name(node): widths_of(node)[1] for node in layers_of(student.net)}


@torch.no_grad()
def error(net, dense):
    return float((net(X) - dense(X)).norm() / dense(X).norm())


def test_obs_keeps_one_of_each_pair_of_twins_and_loses_almost_nothing():
    module = nn.Sequential(nn.Conv2d(3, 12, 3), nn.ReLU(), nn.Conv2d(12, 4, 3))
    module[0].weight.data[6:], module[0].bias.data[6:] = (
        3 * module[0].weight.data[:6],
        3 * module[0].bias.data[:6],
    )
    analysis = analysised(module)
    student = analysis.pruned(analysis.at_ratio(0.5, "local"))
    kept = next(iter(student.kept.values()))
    assert (kept[:6] ^ kept[6:]).all()
    assert error(student.net, module) < 0.03
    by_norm = analysised(module, "l2")
    assert error(by_norm.pruned(by_norm.at_ratio(0.5, "local")).net, module) > 0.1


@pytest.mark.parametrize("criterion", ["obs", "taylor", "l1", "l2", "bn"])
def test_every_criterion_finds_the_channels_that_do_nothing(criterion):
    module = nn.Sequential(conv(3, 8), nn.Conv2d(8, 4, 3)).eval()
    idle = torch.tensor([1, 4, 5, 7])
    module[0][0].weight.data[idle] *= 1e-3
    module[0][1].weight.data[idle] *= 1e-3
    module[1].weight.data[:, idle] *= 1e-3
    analysis = analysised(module, criterion)
    assert not next(iter(analysis.pruned(analysis.at_ratio(0.5, "local")).kept.values()))[idle].any()


@pytest.mark.parametrize("criterion", ["l1", "obs"])
def test_a_global_threshold_does_not_gut_a_layer_with_small_weights(criterion):
    module = nn.Sequential(*(nn.Conv2d(a, b, 3) for a, b in [(3, 32), (32, 32), (32, 32), (32, 2)]))
    module[1].weight.data *= 0.01
    module[2].weight.data *= 0.01
    analysis = analysised(module, criterion)
    left = list(outputs(analysis.pruned(analysis.at_ratio(0.5, "global"))).values())[:3]
    assert sum(left) == 48 and min(left) >= 5 and len(set(left)) > 1


@pytest.mark.parametrize("scope", ["local", "global"])
def test_caps_hold_over_several_rounds(scope):
    student = Student.of(network.capture(classifier(), (X,)))
    limits = WidthLimits.of(student.net, 1, exclude=["2"], caps={"1.body.0": 0.25})
    for ratio in (0.4, 0.7):
        analysis = ImportanceAnalysis(student, limits, [], None, "l2")
        student = analysis.pruned(analysis.at_ratio(ratio, scope))
    assert (
        outputs(student)["2.0"] == 64
        and outputs(student)["1.body.0.0"] >= 24
        and outputs(student)["0.0"] < 16
    )


def test_a_mistyped_layer_gets_a_suggestion():
    with pytest.raises(InputError, match=r"Did you mean '1\.body\.0\.0'"):
        WidthLimits.of(network.capture(classifier(), (X,)), 1, ["1.boddy.0.0"], {})


def test_ratios_give_aligned_widths_where_the_layer_is_wide_enough():
    random = np.random.default_rng(0)
    for _ in range(500):
        size, ratio, alignment = (
            int(random.integers(1, 600)),
            random.uniform(0, 0.95),
            int(random.choice([8, 16, 32])),
        )
        count = allocation.at_ratio(Group((), np.arange(size), 1), ratio, alignment)
        assert 1 <= count <= size and abs(count - size * (1 - ratio)) <= alignment / 2
        if size >= 2 * alignment and size * (1 - ratio) >= alignment:
            assert count == size or count % alignment == 0


def test_each_plan_is_faster_than_the_last_and_predicts_its_own_network():
    analysis = analysised(classifier(64), alignment=16)
    allocations = list(analysis.allocations(analysis.student.net, COST))
    assert np.all(np.diff([chosen.latency_ms for chosen in allocations]) < 0) and allocations[-1].dropped
    for chosen in allocations[::3]:
        net = analysis.pruned(chosen).net
        assert COST.predict(net) == pytest.approx(chosen.latency_ms)


@pytest.mark.parametrize("size, stride", [(3, 1), (3, 2), (1, 1), (5, 2)])
def test_a_layer_of_low_rank_is_split_without_loss(size, stride):
    layer = nn.Conv2d(96, 96, size, stride, size // 2)
    layer.weight.data = (
        torch.einsum("rih,orw->oihw", torch.randn(12, 96, size), torch.randn(96, 12, size)) / 100
    )
    net = fold_batch_norms(network.capture(nn.Sequential(conv(3, 96), layer), (X,)))
    factoring = Factoring(net, batches(X, 32), probe_of(net, X), ())
    thin = factoring.factored(factoring.ranks(1e9, COST, 16))
    assert total_macs(thin) < total_macs(net) / 1.8 and error(thin, net) < 1e-3
    assert not Factoring(net, [], probe_of(net, X), {"1"}).ranks(1e9, COST, 16)


def test_a_lower_resolution_keeps_the_input_and_needs_a_graph_that_allows_it():
    net = network.capture(classifier(), (X,))
    small = resized(resized(net, (12, 12)), (8, 8))
    assert (
        working_size(small) == (8, 8)
        and small(X).shape == (64, 4)
        and total_macs(small) < total_macs(net) / 3.9
    )
    assert (
        resized(network.capture(nn.Sequential(conv(3, 4), nn.Flatten(), nn.Linear(1024, 2)), (X,)), (8, 8))
        is None
    )
    assert resized(network.capture(conv(3, 4), (X,)), (8, 8)) is None


def mlp(tied):
    parts = {"a": nn.Linear(784, 128), "b": nn.Linear(128, 64), "c": nn.Linear(64, 10)}
    parts |= {"d": nn.Linear(64, 64), "e": nn.Linear(64, 64)}
    parts["e"].weight = parts["d"].weight
    middle = (lambda m, x: m.e(m.d(x).relu())) if tied else (lambda m, x: x)
    return network.capture(
        Net(lambda m, x: m.c(middle(m, m.b(m.a(x).relu()).relu())), **parts), (torch.zeros(1, 784),)
    )


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("scope", ["local", "global"])
def test_unstructured_sparsity_is_exact(scope, tied):
    net = mlp(tied)
    weights = [
        weight for weight in masked(net, choose_masks(net, 0.5, scope)).parameters() if weight.ndim == 2
    ]
    shares = [float((weight == 0).float().mean()) for weight in weights]
    assert len(weights) == 3 + tied
    assert np.average(shares, weights=[weight.numel() for weight in weights]) == pytest.approx(0.5, abs=0.01)
    assert (
        np.ptp(shares) > 0.1 if scope == "global" else shares == pytest.approx([0.5] * len(shares), abs=0.01)
    )


def test_two_of_four_keeps_the_larger_inputs_at_each_kernel_position():
    net = network.capture(classifier(), (X,))
    masks = choose_masks(net, "2:4", "local")
    assert "0.0.weight" not in masks  # Three input channels.
    mask, sizes = (
        t.unflatten(1, (-1, 4)) for t in (masks["2.0.weight"], net.state_dict()["2.0.weight"].abs())
    )
    assert (mask.sum(2) == 2).all() and (sizes.where(mask, 9).amin(2) >= sizes.where(~mask, 0).amax(2)).all()


def test_relu_in_place_of_silu_keeps_the_means_and_is_chosen_where_it_is_free():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 32, 1), nn.SiLU(), nn.Conv2d(32, 32, 1), nn.SiLU(), nn.Conv2d(32, 4, 1)]
    layers[0].weight.data *= 100  # So far from zero, the two agree.
    layers[2].weight.data /= 50
    net = network.capture(nn.Sequential(*layers), (X[:1],))
    analysis = ImportanceAnalysis(
        Student.of(net), WidthLimits(32, {}), batches(X, len(X)), probe_of(net, X), rectifies=True
    )
    first = next(chosen for chosen in analysis.allocations(net, COST) if chosen.rectified)
    assert first.rectified == ("silu",) and first.kept == (32, 32)
    both = analysis.pruned(Allocation(first.kept, rectified=("silu", "silu_1"))).net
    assert "silu.default" not in both.code
    torch.testing.assert_close(both(X).mean((0, 2, 3)), net(X).mean((0, 2, 3)), atol=0.01, rtol=0)


def test_a_transformer_works_on_fewer_tokens_as_timm_resamples_it():
    import timm

    torch.manual_seed(0)
    module = timm.models.VisionTransformer(
        32, 4, embed_dim=16, depth=1, num_heads=2, dynamic_img_size=False
    ).eval()
    module.pos_embed.data.normal_()
    x = torch.randn(2, 3, 32, 32)
    smaller = resized(network.capture(module, (x,)), (24, 24))
    module.set_input_size((24, 24))
    torch.testing.assert_close(
        smaller(x), module(nn.functional.interpolate(x, 24, mode="bilinear")), atol=1e-4, rtol=0
    )

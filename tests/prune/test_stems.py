import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgeprune import network
from edgeprune.latency.cpu import CpuCost
from edgeprune.network.layers import fold_batch_norms, layer_name, layers_of, total_macs
from edgeprune.prune import stems
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.resolution import resized
from tests.nets import Net, conv, head, residual
from tests.prune.evidence import batches, probe_of

# Smooth, as photographs are.
X = F.interpolate(torch.randn(96, 3, 8, 8, generator=torch.Generator().manual_seed(0)), 40, mode="bicubic")


def pooled():
    return nn.Sequential(
        conv(3, 16, 7, 2), nn.MaxPool2d(3, 2, 1), residual(16), conv(16, 512, stride=2), head(512)
    )


def inverted():
    first = [conv(3, 16, 3, 2), conv(16, 48, 1), conv(48, 48, 3, 2, 48), conv(48, 16, 1)[:2]]
    return nn.Sequential(*first, conv(16, 512), head(512))


def captured(make):
    torch.manual_seed(0)
    return fold_batch_norms(network.capture(make().eval(), (X,)))


@pytest.fixture(scope="module", params=[pooled, inverted])
def fitted(request):
    net = captured(request.param)
    site = stems.site_of(net)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(stems, "STEPS", 200)
        return net, site, stems.fitted_stem(net, site, batches(X[:64], 16))


@torch.no_grad()
def error(ours, theirs):
    return float((ours - theirs).norm() / (theirs - theirs.mean(0)).norm())


def test_the_site_ends_at_the_thinnest_tensor_of_the_first_coarse_grid():
    assert stems.site_of(captured(pooled))[2:] == (("0.0",), 4)
    assert stems.site_of(captured(inverted))[2:] == (("0.0", "1.0", "2.0", "3.0"), 4)


@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.Sequential(nn.Conv2d(3, 16, 4, 4), conv(16, 512), head(512)),
        lambda: nn.Sequential(conv(3, 64, 3, 2), conv(64, 64, 3, 2), head(64)),
        lambda: nn.Sequential(conv(3, 16, 3, 2), head(16)),
        lambda: Net(lambda m, x: m.body(x) + x.mean((1, 2, 3))[:, None], body=pooled()),
    ],
    ids=["reads patches", "holds the weights", "never coarse", "image read again"],
)
def test_some_networks_have_no_site(make):
    assert stems.site_of(captured(make)) is None


def test_a_fitted_stem_tracks_the_layers_that_it_replaces_on_unseen_images(fitted, tmp_path):
    net, site, _ = fitted
    lean = stems.grafted(*fitted)
    assert not set(site.layers) & set(map(layer_name, layers_of(lean)))
    assert error(lean(X[64:]), net(X[64:])) < 0.5
    assert stems.patch_of(lean) == 4 and stems.site_of(lean) is None
    network.save(lean, tmp_path / "net")
    assert torch.equal(network.load(tmp_path / "net")(X), lean(X))


def test_a_stem_fits_any_cut_and_the_plan_spends_nothing_on_its_site(fitted):
    net, site, stem = fitted
    probe = probe_of(net, X)
    analysis = ImportanceAnalysis(Student.of(net), WidthLimits(4, {}), batches(X, 32), probe)
    allocations = list(analysis.allocations(net, CpuCost(), site.nodes))
    narrowed = [
        allocation for allocation in allocations if not analysis.channels_kept(allocation, site.end).all()
    ]
    cut = analysis.pruned(narrowed[0]).net
    lean = stems.grafted(cut, site, stem, analysis.channels_kept(narrowed[0], site.end))
    assert error(lean(X[64:]), cut(X[64:])) < 0.5
    assert all(
        analysis.pruned(allocations[-1]).kept[node.name].all()
        for node in layers_of(net)[: len(site.layers) - 1]
    )


def test_wider_patches_are_a_lower_resolution_with_no_resize(fitted):
    lean = stems.grafted(*fitted)
    assert error(stems.with_patches(lean, 8)(X), lean(F.avg_pool2d(X, 2))) < 1e-3
    for patch in (5, 6):
        wide, side = stems.with_patches(resized(lean, (36, 36)), patch), 40 // patch
        shrunk = F.adaptive_avg_pool2d(
            X[..., : side * patch, : side * patch].repeat_interleave(4, 2).repeat_interleave(4, 3), side * 4
        )
        assert error(wide(X), lean(shrunk)) < 1e-3
        assert total_macs(wide) < total_macs(lean) and "upsample" not in wide.code

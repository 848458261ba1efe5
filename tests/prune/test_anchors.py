import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from edgeprune import graph, network
from edgeprune.network.core import clone
from edgeprune.network.layers import layers_of
from edgeprune.prune import stems
from edgeprune.prune.channels import analyse
from edgeprune.prune.resolution import resized
from edgeprune.quantize import passes
from tests.graph.builders import CPU
from tests.nets import Net, conv

SIZE, STRIDES, CLASSES = (48, 64), (8, 16), 6  # As many classes as rows, which must not be mistaken for them.
X = torch.randn(2, 3, *SIZE, generator=torch.Generator().manual_seed(0))


def cells(like):
    """Each cell's x and y, as [2, rows, columns]."""
    return torch.stack(torch.meshgrid(*map(torch.arange, like.shape[:1:-1]), indexing="xy")) + 0.5


def by_distances(maps):
    """Anchor-free: the levels are joined, and then decoded. It also gives prototypes of masks."""
    centres = torch.cat([cells(one).flatten(1) for one in maps], 1)
    strides = torch.cat(
        [torch.full([one[0, 0].numel()], step) for one, step in zip(maps, STRIDES, strict=True)]
    )
    near, far, scores = torch.cat([one.flatten(2).view(len(one), 4 + CLASSES, -1) for one in maps], 2).split(
        [2, 2, CLASSES], 1
    )
    return torch.cat([torch.cat([centres - near, centres + far], 1) * strides, scores.sigmoid()], 1), maps[0]


def by_priors(maps):
    """Anchor-based: each level is decoded on its own grid, for two priors."""
    rows = []
    for one, stride in zip(maps, STRIDES, strict=True):
        values = one.view(len(one), 2, 5, *one.shape[2:]).permute(0, 1, 3, 4, 2).sigmoid()
        priors = torch.tensor([9.0, 20.0]).view(2, 1, 1, 1).expand(2, *one.shape[2:], 2)
        shifts, sizes, scores = values.split([2, 2, 1], 4)
        rows.append(torch.cat([(shifts + cells(one).permute(1, 2, 0)) * stride, sizes * priors, scores], 4))
    return (torch.cat([one.reshape(len(one), -1, 5) for one in rows], 1),)


def undecoded(maps):
    return (torch.cat([one.reshape(len(one), 4 + CLASSES, -1) for one in maps], 2),)


def detector(decode):
    def forward(m, x):
        coarse = m.down(fine := m.body(x))
        return decode([m.fine(fine + F.interpolate(coarse, fine.shape[2:])), m.coarse(coarse)])

    torch.manual_seed(0)
    body = nn.Sequential(conv(3, 4, 3, 2), conv(4, 8, 3, 2), conv(8, 32, 3, 2))
    heads = {name: nn.Conv2d(32, 4 + CLASSES, 1) for name in ("fine", "coarse")}
    module = Net(forward, body=body, down=conv(32, 32, 3, 2), **heads).eval()
    return module, network.capture(module, (X[:1],))


@pytest.fixture(scope="module")
def anchor_free():
    return detector(by_distances)


def rows(output):
    """One for each anchor."""
    return output.mT if output.shape[1] == 4 + CLASSES else output


@pytest.mark.parametrize("decode", [by_distances, by_priors])
@torch.no_grad()
def test_a_detector_gives_the_boxes_of_a_smaller_image_in_the_pixels_of_its_input(decode):
    module, net = detector(decode)
    for sizes in ([(32, 48)], [(40, 56), (32, 48)], [(24, 40)]):
        small = net
        for size in sizes:
            small = resized(small, size)
        assert [one.shape for one in small(X)] == [one.shape for one in net(X)]
        wanted = rows(module(F.interpolate(X, size, mode="bilinear"))[0])
        wanted[..., :4] *= torch.tensor([SIZE[1] / size[1], SIZE[0] / size[0]] * 2)
        distances = (rows(small(X)[0])[:, :, None] - wanted[:, None]).abs().amax(3)
        assert distances.amin(1).max() < 1e-3 and distances.amin(2).max() < 1e-3


def centres_of(net):
    """The anchors' own places, which a detector with no weights gives as its boxes."""
    for weight in net.parameters():
        weight.data.zero_()
    return net(X)[0][0, :2]


def test_each_anchor_repeats_the_one_that_covers_it(anchor_free):
    net = clone(anchor_free[1])
    apart = (centres_of(resized(net, (24, 32))) - centres_of(net)).abs()
    assert (apart[:, :48] == STRIDES[0] / 2).all() and (apart[:, 48:] == STRIDES[1] / 2).all()


def test_a_stem_whose_patches_leave_a_margin_keeps_the_boxes_in_place(anchor_free):
    net = clone(anchor_free[1])
    site = stems.Site(layers_of(net)[2].args[0].name, frozenset(), (), 4)
    stem = nn.Sequential(nn.Conv2d(3, 8, 4, 4))
    lean = stems.grafted(resized(net, site.working_size(SIZE, 5)), site, stem)
    for patch in (5, 7):
        lean = stems.with_patches(lean, patch)
        assert centres_of(lean)[:, 0].tolist() == pytest.approx([STRIDES[0] / 2 * patch / 4] * 2)


def test_a_smaller_detector_can_be_pruned_saved_and_exported(anchor_free, tmp_path):
    net = anchor_free[1]
    network.save(small := resized(net, (32, 48)), tmp_path)
    assert [one.layers for one in analyse(small).groups] == [one.layers for one in analyse(net).groups]
    smaller = resized(network.load(tmp_path), (24, 32))
    model = passes.prepare(graph.export(smaller, (X[:1],), CPU.opset), CPU)
    outputs = graph.Runner(model)([X[:1].numpy()])
    for got, wanted in zip(outputs, resized(small, (24, 32))(X[:1]), strict=True):
        np.testing.assert_allclose(got, wanted.detach(), atol=1e-3)


def test_offsets_from_anchors_that_are_outside_the_model_keep_their_resolution():
    assert resized(detector(undecoded)[1], (32, 48)) is None

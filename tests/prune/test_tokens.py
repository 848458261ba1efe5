import numpy as np
import pytest
import torch
from timm.models.vision_transformer import VisionTransformer
from torch.nn import functional as F

from edgeprune import graph, network
from edgeprune.data import Task
from edgeprune.prune import tokens
from edgeprune.prune.analysis import ImportanceAnalysis, Student, WidthLimits
from edgeprune.prune.channels import analyse
from edgeprune.prune.resolution import resized
from edgeprune.prune.variants import Variant, at_resolution, like, variants
from edgeprune.training.distillation import OutputMatch
from tests.nets import classifier

X = torch.randn(8, 3, 20, 24, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", params=[True, False], ids=["class token", "mean"])
def transformer(request):
    torch.manual_seed(0)
    pooling = {} if request.param else {"class_token": False, "global_pool": "avg"}
    module = VisionTransformer(
        (20, 24), 4, num_classes=4, embed_dim=16, depth=2, num_heads=2, **pooling
    ).eval()
    return module, network.capture(module, (X[:1],))


def test_the_later_blocks_work_on_the_means_of_patches(transformer):
    module, net = transformer
    late, middle, early = tokens.pooling_sites(net)
    x, leading = module.blocks[0](module._pos_embed(module.patch_embed(X))), module.num_prefix_tokens
    means = F.avg_pool2d(x[:, leading:].mT.unflatten(2, (5, 6)), 2, ceil_mode=True).flatten(2).mT
    wanted = module.forward_head(module.norm(module.blocks[1](torch.cat([x[:, :leading], means], 1))))
    for start in (net, tokens.pooled(net, late)):
        torch.testing.assert_close((small := tokens.pooled(start, middle))(X), wanted)
    assert tokens.pooling_of(small).name == middle
    assert variants(net, small, False, False) == [[Variant()], [Variant(pooling=early)]]


def test_pooled_tokens_can_be_pruned_resized_saved_and_exported(transformer, tmp_path):
    net = transformer[1]
    probe = OutputMatch(Task("classification"), [net(X).detach()], 1).probe
    analysis = ImportanceAnalysis(Student.of(net), WidthLimits(4, {}), [(X,)], probe, "l1")
    site, allocation = tokens.pooling_sites(net)[1], analysis.at_ratio(0.5, "local")
    thin = analysis.pruned(allocation, at_resolution(net, Variant(pooling=site)), False).net
    torch.testing.assert_close(thin(X), tokens.pooled(analysis.pruned(allocation, None, False).net, site)(X))
    assert len(analyse(thin).groups) == len(analysis.channels.groups)
    network.save(small := resized(thin, (16, 20)), tmp_path)
    exported = graph.Runner(graph.export(network.load(tmp_path), (X[:1],), 13))([X[:1].numpy()])[0]
    np.testing.assert_allclose(exported, small(X[:1]).detach(), atol=1e-5)
    torch.testing.assert_close(like(net, small)(X), tokens.pooled(resized(net, (16, 20)), site)(X))


def test_a_convolutional_network_has_no_tokens():
    assert not tokens.pooling_sites(network.capture(classifier(), (X[:1],)))

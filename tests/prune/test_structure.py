import numpy as np
import pytest
import torch
from torch import nn

from edgeprune import network
from edgeprune.network.core import clone, tensor_of
from edgeprune.network.layers import TRANSPOSED_CONVS, layer_name, layers_of, op_name, total_macs, widths_of
from edgeprune.prune.blocks import residual_blocks, without_blocks
from edgeprune.prune.channels import analyse
from edgeprune.prune.slicing import sliced
from tests.nets import Net, classifier, conv
from tests.prune.blocks import BLOCKS, WIDTH

X = torch.randn(3, 3, 8, 8, generator=torch.Generator().manual_seed(0))


def masked(net, channels, keep):
    """The dense network, with every layer deaf to the channels that go."""
    net = clone(net)
    for node in layers_of(net):
        if node.name in channels.consumers:
            weight = tensor_of(net, node.args[1]).data
            weight = weight if op_name(node) in TRANSPOSED_CONVS else weight.transpose(0, 1)
            weight[~keep[channels.consumers[node.name]][: len(weight)]] = 0
    return net


def pruned_at_random(module, inputs=(X,), seed=0):
    """Checks the oracle, and gives the dense network, its channels and the sliced network."""
    net, random = network.capture(module, inputs), np.random.default_rng(seed)
    channels = analyse(net)
    keep = np.ones(channels.unit_count, bool)
    for group in channels.groups:
        keep[random.permutation(group.units)[: (len(group.units) + 1) // 3]] = False
    small = sliced(net, channels, keep)
    torch.testing.assert_close(small(*inputs), masked(net, channels, keep)(*inputs), atol=1e-3, rtol=1e-3)
    return net, channels, small


def around(*blocks):
    return nn.Sequential(conv(3, WIDTH), *blocks, nn.Conv2d(WIDTH, 2, 1))


def widths(net):
    return {layer_name(node): widths_of(node) for node in layers_of(net)}


@pytest.mark.parametrize("name", BLOCKS)
def test_each_structure_is_pruned_and_equals_the_masked_network(name):
    torch.manual_seed(0)
    net, channels, small = pruned_at_random(around(BLOCKS[name]()))
    frozen = {"hand-written norm": {"1.a.0"}, "unknown op": {"1.a.0"}, "spatial gate": {"1.a"}}.get(
        name, set()
    )
    assert channels.frozen.keys() == {"2", *frozen}
    assert total_macs(small) < 0.8 * total_macs(net)


@pytest.mark.parametrize("seed", range(25))
def test_random_graphs_equal_the_masked_network(seed):
    torch.manual_seed(seed)
    first, second, left, right = (
        BLOCKS[name]() for name in np.random.default_rng(seed).choice(list(BLOCKS), 4)
    )
    joins = [lambda m, x: m.left(x) + m.right(x), lambda m, x: m.out(torch.cat([m.left(x), m.right(x)], 1))]
    fork = Net(joins[seed % 2], left=left, right=right, out=conv(2 * WIDTH, WIDTH, 1))
    net, _, small = pruned_at_random(around(first, fork, second), seed=seed)
    assert total_macs(small) < total_macs(net)


def test_an_unknown_op_is_named():
    assert (
        "no rule for sort" in analyse(network.capture(around(BLOCKS["unknown op"]()), (X,))).frozen["1.a.0"]
    )


@pytest.mark.parametrize(
    "flatten", [lambda x: x.view(-1, 12 * 64), lambda x: x.view(len(x), 768), nn.Flatten()]
)
def test_a_flatten_with_a_literal_size_follows(flatten):
    module = Net(lambda m, x: m.fc(flatten(m.a(x))), a=conv(3, 12), fc=nn.Linear(768, 2))
    assert widths(pruned_at_random(module)[2]) == {"a.0": (3, 8), "fc": (512, 2)}


def test_one_channel_in_and_out_is_not_taken_for_depthwise():
    module = nn.Sequential(conv(1, 12), conv(12, 24), nn.Conv2d(24, 1, 3))
    assert widths(pruned_at_random(module, (X[:, :1],))[2]) == {"0.0": (1, 8), "1.0": (8, 16), "2": (16, 1)}


def test_several_inputs_and_every_output_keep_their_widths():
    def forward(m, image, extra):
        joined = m.mix(torch.cat([m.a(image).mean((2, 3)), extra], 1)).relu()
        return {"scores": m.scores(joined), "more": (m.more(joined),)}

    module = Net(
        forward, a=conv(3, 12), mix=nn.Linear(17, 12), scores=nn.Linear(12, 2), more=nn.Linear(12, 6)
    )
    small = pruned_at_random(module, (X, torch.randn(3, 5)))[2]
    assert widths(small) == {"a.0": (3, 8), "mix": (13, 8), "scores": (8, 2), "more": (8, 6)}


def test_attention_loses_whole_heads():
    _, channels, small = pruned_at_random(around(BLOCKS["attention"]()))
    assert [
        (len(group.units), group.unit_width) for group in channels.groups if group.layers == ("1.qkv",)
    ] == [(4, 18)]
    assert widths(small)["1.out"][0] == 3 * 6


def test_layer_norm_freezes_a_residual_stream_but_not_a_hidden_layer():
    mlp = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 12), nn.LayerNorm(12), nn.GELU(), nn.Linear(12, 8))
    module = nn.Sequential(nn.Linear(8, 8), Net(lambda m, x: x + m.mlp(x), mlp=mlp), nn.Linear(8, 2))
    net = network.capture(module, (X[:, 0],))
    channels = analyse(net)
    assert [group.layers for group in channels.groups] == [("1.mlp.1",)]
    assert sliced(net, channels, np.arange(13) < 9)(X[:, 0]).shape == (3, 8, 2)


def test_a_dropped_block_equals_its_shortcut():
    module = classifier().eval()
    net = network.capture(module, (X,))
    (block,) = residual_blocks(net)
    assert block.layers == ("1.body.0.0", "1.body.1.0")
    small = without_blocks(net, [block])
    torch.testing.assert_close(small(X), module[2:](module[0](X)))
    assert not any("body" in name for name in small.state_dict())

"""Models as users write them: each is captured, saved and exported, and must still give what the module gives."""

import numpy as np
import onnxruntime
import pytest
import torch
import torchvision
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parametrizations, prune

from edgeprune import graph, network
from edgeprune.errors import InputError
from edgeprune.graph.layout import batch_axes
from edgeprune.graph.refusals import naming_refused_calls
from edgeprune.models.exported import load_exported
from edgeprune.network.core import batching
from edgeprune.network.layers import layer_name, layers_of
from edgeprune.network.store import described, rebuilt
from edgeprune.target import load_target
from edgeprune.training.hardware import best_device, placed
from tests.nets import Net

X = torch.randn(5, 3, 6, 6, generator=torch.Generator().manual_seed(0))
ROWS = X.flatten(1)[:, :4]


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@torch.no_grad()
def deployed(module, inputs=(X,), batch=1, target="cpu"):
    """Check the reloaded network and the file against the module, and return both."""
    net, target = network.capture(module, inputs, batch), load_target(target)
    net = rebuilt(described(net), net.state_dict())
    first = [tensor[:batch] for tensor in inputs]
    model = graph.fit_target(graph.export(net, first, target.opset), target)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    got = session.run(None, {one.name: x.numpy() for one, x in zip(session.get_inputs(), first, strict=True)})
    wanted = network.flatten(module.eval()(*(tensor.clone() for tensor in first)))
    torch.testing.assert_close(list(map(torch.tensor, got)), wanted, atol=1e-4, rtol=1e-3)
    rows = network.runner(module, batch)([tensor.numpy() for tensor in inputs])
    assert {len(output) for output in rows} == {len(inputs[0])}
    torch.testing.assert_close(
        network.flatten(net(*inputs)), list(map(torch.tensor, rows)), atol=1e-4, rtol=1e-3
    )
    return net, model


def test_a_layer_may_have_any_name():
    names = ["conv+bn", "global", "class", 'q"\\n', "graph", "\ufb01", "x(0)"]

    def forward(m, x):
        for name in names:
            x = getattr(m, name)(x)
        x[:, 0] = 0
        return x

    net, model = deployed(Net(forward, **{name: nn.Linear(4, 4) for name in names}), (ROWS,))
    assert list(map(layer_name, layers_of(net))) == names
    assert [node.name for node in model.graph.node if node.op_type == "Gemm"] == names


def test_a_nan_weight_is_named_unless_nothing_reads_it():
    module = Net(lambda m, x: m.used(x), used=nn.Linear(4, 4), spare=nn.Linear(4, 4))
    module.spare.weight.data[0, 0] = torch.nan
    model = graph.export(network.capture(module, (ROWS,)), (ROWS,), 17)
    module.used.bias.data[1] = torch.nan
    with pytest.raises(InputError, match=r"'used\.bias' holds NaN"):
        network.capture(module, (ROWS,))
    model.graph.initializer[0].raw_data = np.full(model.graph.initializer[0].dims, np.nan, "f4").tobytes()
    with pytest.raises(InputError, match=r"'used\.\w+' holds NaN"):
        graph.simplify(model, [ROWS.numpy()])


def test_a_failed_export_prints_nothing(capfd):
    with pytest.raises(InputError, match="cannot be written as ONNX"):
        graph.export(Net(lambda m, x: x.cummax(1)[0]), (ROWS,), 17)
    assert capfd.readouterr() == ("", "")


def test_an_op_that_the_target_lacks_is_named_with_its_module():
    warp = Net(lambda _, x: F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False))
    net = network.capture(Net(lambda m, x: m.decoder(x.relu()), decoder=nn.Sequential(warp)), (X,))
    nano = load_target("jetson-nano")
    with pytest.raises(InputError, match=r"'decoder\.0' calls grid_sampler"), naming_refused_calls(net, nano):
        graph.export(net, (X[:1],), nano.opset)


def random_writes(seed):
    random = np.random.default_rng(seed)

    def place():
        start = int(random.integers(3))
        choices = [start - 1, slice(start, start + 2), slice(start, None, 2), slice(None)]
        return slice(None), *(choices[n] for n in random.integers(4, size=random.integers(1, 4)))

    steps = [(place(), int(random.integers(4))) for _ in range(4)]

    def forward(m, x):
        y = m.a(x)
        for where, kind in steps:
            if kind == 0:
                y[where] = y[where].sigmoid()
            elif kind == 1:
                y[where] *= 2
            else:
                y[where] = 0.5 if kind == 2 else m.level
        return y

    return Net(forward, a=nn.Conv2d(3, 6, 1), level=nn.Parameter(torch.ones(())))


@pytest.mark.parametrize("seed", range(4))
def test_random_writes_in_place(seed):
    assert not batching(deployed(random_writes(seed), batch=1 + seed % 2)[0]).fixed


@pytest.mark.parametrize("batch", [1, 3])
def test_outputs_keep_their_own_batch_axis(batch):
    module = Net(
        lambda m, x: (m.a(x).mean(2).permute(2, 0, 1), x.sum(1), m.anchors * 2),
        a=nn.Conv2d(3, 3, 1),
        anchors=torch.rand(3, 4),
    )
    net, model = deployed(module, batch=batch)
    assert batch_axes(model) == [1, 0, None] and not batching(net).fixed
    assert network.in_own_layout(net)(X)[0].shape == (6, 5, 3)


@pytest.mark.parametrize(
    "batch, forward",
    [
        (1, lambda m, x: m.a((x - x.mean()) / x.std())),
        (1, lambda m, x: m.a(x[0]).amax((1, 2))),
        (2, lambda m, x: (m.a(x - x.mean(0)), m.a(x).mean(0))),
    ],
)
def test_a_forward_that_mixes_its_batch_is_taken_at_the_deployed_size(batch, forward):
    net, _ = deployed(Net(forward, a=nn.Conv2d(3, 4, 1)), batch=batch)
    assert batching(net).fixed == batch
    with pytest.raises(InputError, match=f"only at {batch}"):
        graph.export(net, (X,), 17)


def test_integer_inputs():
    module = Net(lambda m, ids, mask: (m.table(ids) * mask[..., None]).sum(1), table=nn.Embedding(9, 4))
    deployed(module, (torch.randint(9, (5, 6)), torch.rand(5, 6) > 0.5))


class Video(nn.Module):
    def forward(self, frame, verbose=False, state=None, labels=None, *, depth=None):
        return frame + (0 if state is None else 10 * state) + (0 if depth is None else 100 * depth)


@pytest.mark.parametrize(
    "fields, names, total",
    [
        ("x y", "frame", 1),
        ("x0 x1", "frame state", 11),
        ("x depth labels", "frame depth", 101),
        ("#0 #1", "frame", 1),
        ("#0 #1 #2", "frame state", 11),
    ],
)
def test_every_input_in_the_data_reaches_the_forward(fields, names, total):
    module, ones = Video(), torch.ones(1, 2)
    assert network.bind_inputs(module, dict.fromkeys(fields.split(), ones.numpy())) == names.split()
    inputs = (ones,) * len(names.split())
    assert network.capture(module, inputs)(*inputs).tolist() == [[total] * 2]


def test_a_pt2_may_have_keyword_and_constant_arguments(tmp_path):
    torch.export.save(torch.export.export(Video(), (ROWS, True), {"depth": -ROWS}), tmp_path / "model.pt2")
    module, shapes = load_exported(tmp_path / "model.pt2", allow_pickle=False)
    assert list(shapes) == ["frame", "depth"]
    torch.testing.assert_close(network.capture(module, (ROWS, ROWS))(ROWS, ROWS / 100), 2 * ROWS)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_made_by_hooks_are_taken_at_their_values():
    module = nn.Sequential(
        prune.l1_unstructured(nn.Conv2d(3, 4, 1), "weight", 0.3),
        nn.utils.weight_norm(nn.Conv2d(4, 4, 3), dim=1),
        nn.utils.spectral_norm(nn.ConvTranspose2d(4, 2, 3)),
        parametrizations.weight_norm(nn.Conv2d(2, 4, 1)),
    )
    module(X)
    assert list(map(layer_name, layers_of(deployed(module)[0]))) == ["0", "1", "2", "3"]
    plain = network.plain_copy(module).state_dict()
    torch.testing.assert_close(network.plain_weights(module.state_dict(), plain), dict(plain))


@pytest.mark.parametrize("pool", [(2, 2, 0), (3, 2, 1)])
def test_unpooling_needs_no_indices_from_the_runtime(pool):
    def forward(m, x):
        y, where = F.max_pool2d(x.relu(), *pool, return_indices=True)
        return F.max_unpool2d(y + 1, where, *pool, output_size=(6, 6))

    _, model = deployed(Net(forward), batch=2, target="jetson-nano")
    assert [len(node.output) for node in model.graph.node if node.op_type == "MaxPool"] == [1]


def test_a_deformable_convolution_becomes_sampling():
    module = Net(
        lambda m, x: m.conv(m.a(x), 3 * m.offsets(x), m.mask(x).sigmoid()),
        a=nn.Conv2d(3, 8, 1),
        offsets=nn.Conv2d(3, 24, (3, 2), (2, 1), 1),
        mask=nn.Conv2d(3, 12, (3, 2), (2, 1), 1),
        conv=torchvision.ops.DeformConv2d(8, 4, (3, 2), (2, 1), 1, groups=2),
    )
    deployed(module, batch=2, target="jetson-orin-nano")


def test_fourier_transforms_become_layers():
    def forward(m, x):
        frames = torch.stft(x.flatten(1), 16, 4, 11, m.window, normalized=True, return_complex=True)
        return frames[..., :-1].abs() ** 2, torch.view_as_real(frames), torch.fft.rfft(x, 8, 2, "ortho").imag

    deployed(Net(forward, window=torch.hann_window(11)), batch=2, target="jetson-nano")


def test_recurrent_stacks_keep_their_outputs_and_states():
    def forward(m, x):
        y, (h, c) = m.lstm(x.flatten(2))
        return m.gru(y.transpose(0, 1), m.start.expand(-1, len(x), -1).contiguous())[0], h[-2], c

    lstm = nn.LSTM(36, 5, 2, batch_first=True, bidirectional=True, dropout=0.5)
    deployed(
        Net(forward, lstm=lstm, gru=nn.GRU(10, 4, 2, bias=False), start=nn.Parameter(torch.rand(2, 1, 4))),
        batch=2,
    )


def assigned_by_list(x):
    x = x * 2
    x[:, [0, 2]] = x[:, [0, 2]].exp()
    return x


@pytest.mark.parametrize(
    "forward",
    [
        assigned_by_list,
        lambda x: F.interpolate(x[..., :5], (4, 3), mode="bicubic", antialias=True),
        lambda x: (F.adaptive_avg_pool2d(x, (4, 5)), F.adaptive_max_pool2d(x, (5, 4))),
        lambda x: F.fold(F.unfold(x, (2, 3), 1, 1, 2), 6, (2, 3), 1, 1, 2),
        lambda x: (F.glu(x, 2), *x.max(2), x.min(3, keepdim=True)[0]),
        lambda x: torch.einsum("bhid,bjhd->bjhi", x, x.transpose(1, 2).cos()),
    ],
)
def test_a_call_and_its_written_out_form_agree(forward):
    deployed(Net(lambda _, x: forward(x)), batch=2, target="jetson-orin-nano")


def test_a_condition_picks_its_branch_for_each_input():
    module = Net(lambda m, x: torch.cond(x.sum() > 0, m.a, m.b, (x,)), a=nn.Linear(4, 2), b=nn.Linear(4, 2))
    rows = torch.cat([ROWS.abs(), -ROWS.abs()])
    with torch.no_grad():
        torch.testing.assert_close(
            network.capture(module, (rows,))(rows), torch.cat([module.a(rows[:5]), module.b(rows[5:])])
        )


def test_cells_become_recurrent_layers():
    def forward(m, x):
        h, c = m.lstm(x, m.lstm(x))
        return m.gru(h), m.rnn(c, h)

    deployed(Net(forward, lstm=nn.LSTMCell(4, 3), gru=nn.GRUCell(3, 2, False), rnn=nn.RNNCell(3, 3)), (ROWS,))


def test_an_input_that_nothing_reads_stays_in_the_file():
    _, model = deployed(Net(lambda m, spare, x: m.a(x), a=nn.Linear(4, 2)), (X, ROWS))
    assert [value.name for value in model.graph.input] == ["input_0", "input_1"]


def test_an_encoder_with_a_padding_mask():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1)
    module = Net(lambda m, x, mask: m.encoder(x, src_key_padding_mask=mask), encoder=encoder).eval()
    inputs = X[:, 0, :, :4], (torch.arange(6) > 3).expand(5, 6)
    torch.testing.assert_close(network.capture(module, inputs)(*inputs), module(*inputs))


def test_a_squeezed_output_has_a_row_for_a_lone_sample():
    run = network.runner(Net(lambda _, x: x.mean((2, 3), keepdim=True).squeeze()))
    assert run([X[:1].numpy()])[0].shape == (1, 3)


def test_noise_in_evaluation_mode_is_named():
    module = nn.Sequential(nn.Linear(4, 4), Net(lambda _, x: x + torch.randn_like(x)))
    with pytest.raises(InputError, match="'1' calls randn_like"):
        network.capture(module, (ROWS,))


def test_calls_with_no_16_bit_kernel_run_under_autocast():
    module = Net(
        lambda m, x: m.conv(F.interpolate(m.a(x), 6, mode="bilinear", antialias=True), m.offsets(x)),
        a=nn.Conv2d(3, 3, 3),
        offsets=nn.Conv2d(3, 2, 1),
        conv=torchvision.ops.DeformConv2d(3, 2, 1),
    )
    net = placed(network.capture(module, (X,)))
    with torch.autocast(best_device().type, torch.bfloat16):
        output = net(X.to(best_device()))
    torch.testing.assert_close(output.cpu(), module(X), atol=0.05, rtol=0)


def test_tied_scores_choose_the_same_rows_as_in_onnx():
    net = network.capture(Net(lambda _, x: x.flatten(1).gather(1, x.flatten(1).sign().topk(9)[1])), (X,))
    outputs = graph.Runner(graph.export(net, (X,), 17))([X.numpy()])
    np.testing.assert_array_equal(network.reference_outputs(net, [X.numpy()]), outputs)


def test_a_recurrent_graph_traced_on_one_sample_is_never_given_more():
    module = Net(lambda m, x: m.lstm((x - x.mean())[:, 0])[0], lstm=nn.LSTM(6, 64, batch_first=True))
    assert batching(network.capture(module, (X,))).fixed == 1

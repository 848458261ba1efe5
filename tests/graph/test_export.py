import numpy as np
import onnx
import pytest
import torch
from torch import nn

from edgeprune import graph, network
from edgeprune.errors import InputError
from edgeprune.graph.opsets import opset_of
from tests.graph.builders import CPU, NANO, XAVIER, answers, conv, exported, images, ops, run
from tests.nets import Net


def modern():
    """Operators that old runtimes lack, or spell differently."""

    def wiring(net, x):
        x = nn.functional.interpolate(nn.functional.hardswish(net.bn(net.stem(x))), scale_factor=2.0)
        first, second, third = nn.functional.mish(x).chunk(3, 1)
        x = net.norm(torch.cat([third, first, second], 1).flatten(2).transpose(1, 2))
        return net.head(nn.functional.gelu(x) + nn.functional.gelu(x, approximate="tanh")).mean(1)

    net = Net(wiring, stem=conv(3, 8), bn=nn.BatchNorm2d(8), norm=nn.LayerNorm(8), head=nn.Linear(8, 4))
    net.bn.running_mean.normal_()
    return net


@pytest.mark.parametrize(("opset", "ir_version"), [(13, 7), (17, 8), (19, 9)])
def test_the_opset_asked_for_is_the_one_written(opset, ir_version):
    module, x = modern(), images(3)
    net = network.capture(module, (torch.from_numpy(x),))
    model = exported(net, x, opset)
    onnx.checker.check_model(model, full_check=True)
    assert (opset_of(model), model.ir_version) == (opset, ir_version)
    assert "BatchNormalization" not in ops(model)
    assert graph.check_parity("export", answers(module, x), run(model, x)) < 1e-5


def test_an_open_batch_survives_the_move_to_opset_13():
    module, x = modern(), images(3)
    model = exported(network.capture(module, (torch.from_numpy(x),)), x, 13, dynamic_batch=True)
    onnx.checker.check_model(model, full_check=True)
    runner = graph.Runner(model)
    assert runner.batch_size is None
    assert graph.check_parity("export", answers(module, x), runner([x])) < 1e-5


@pytest.mark.parametrize("target", [NANO, XAVIER], ids=lambda target: target.name)
@pytest.mark.parametrize("opset", [17, 20])
def test_a_users_newer_file_is_fitted_to_an_old_jetpack(target, opset, tmp_path):
    module, x = modern().eval(), images(2)
    torch.onnx.export(
        module, (torch.from_numpy(x),), tmp_path / "own.onnx", dynamo=False, opset_version=opset
    )
    own = graph.load(tmp_path / "own.onnx")
    before = own.SerializeToString()
    simple, _ = graph.simplify(own, [x])
    graph.save(graph.fit_target(simple, target), tmp_path / "fitted.onnx", target)
    fitted = onnx.load(tmp_path / "fitted.onnx")
    onnx.checker.check_model(fitted, full_check=True)
    assert opset_of(fitted) == target.opset
    assert "LayerNormalization" not in ops(fitted)
    assert {"stem", "head"} <= {node.name for node in fitted.graph.node}
    assert graph.check_parity("fit", answers(module, x), run(fitted, x)) < 1e-5
    assert own.SerializeToString() == before


def test_what_an_old_jetpack_cannot_run_is_refused_by_name():
    warp = Net(lambda _, x: nn.functional.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False))
    with pytest.raises(InputError, match=r"GridSample.*opset 13"):
        graph.fit_target(exported(warp, images(1)), NANO)


def test_a_file_too_new_for_the_target_does_not_replace_a_good_one(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(b"earlier")
    with pytest.raises(InputError, match="opset 17"):
        graph.save(exported(conv(3, 4), images(1)), path, NANO)
    assert path.read_bytes() == b"earlier"


@pytest.mark.parametrize(
    ("wiring", "names"),
    [
        (lambda _, x: x + 1, ["output"]),
        (lambda _, x: (x + 1, [x * 2]), ["output_0", "output_1"]),
        (lambda _, x: {"mask": x + 1, "depth": x * 2}, ["mask", "depth"]),
    ],
)
def test_inputs_and_outputs_are_named(wiring, names):
    x = images(2)
    model = exported(network.capture(Net(wiring), (torch.from_numpy(x),)), x)
    assert [value.name for value in (*model.graph.input, *model.graph.output)] == ["input", *names]
    np.testing.assert_allclose(run(model, x)[0], x + 1)


def test_export_leaves_a_training_module_as_it_was():
    module = nn.Sequential(conv(3, 4), nn.BatchNorm2d(4), nn.BatchNorm2d(4)).train()
    module[2].eval()
    graph.export(module, (torch.from_numpy(images(1)),), CPU.opset)
    assert [part.training for part in module] == [True, True, False]
    assert not module[1].running_mean.any()


def test_count_gives_multiply_accumulates_a_sample_and_parameters():
    module = nn.Sequential(conv(3, 8, stride=2), conv(8, 8, groups=8), nn.Flatten(), nn.Linear(512, 5))
    model = graph.export(module, (torch.from_numpy(images(4)),), 17)
    parameters = sum(tensor.numel() for tensor in module.parameters())
    assert graph.count(model) == (64 * 8 * 27 + 64 * 8 * 9 + 512 * 5, parameters)

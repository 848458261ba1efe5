import json
import shlex

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn
from typer.testing import CliRunner

import edgeprune
from edgeprune import graph, network, quantize
from edgeprune.cli import app
from edgeprune.errors import InputError
from edgeprune.studies import lab, lottery
from edgeprune.studies.order import with_rounded_weights
from edgeprune.studies.results import FROZEN, PRUNE_FIRST, RECALIBRATED, Study
from edgeprune.studies.wording import study_page
from edgeprune.target import load_target
from tests.report.browser import MARKUP, chromium, opened


@pytest.fixture
def recorded(monkeypatch):
    """Each arm's last model, as it was scored."""
    models, record = {}, lab.Lab.record

    def spy(self, name, level, plain, deployed=None, *rest):
        models[name, level] = deployed or plain
        record(self, name, level, plain, deployed, *rest)

    monkeypatch.setattr(lab.Lab, "record", spy)
    return models


def tensors(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}


def activation_scales(model):
    return {
        float(tensors(model)[node.input[1]]) for node in model.graph.node if node.op_type == "QuantizeLinear"
    }


def test_order_compares_six_arms_at_equal_widths(options, recorded):
    found = edgeprune.study("order", **options | {"seeds": 2}, ratio=0.5)
    dense, quantized, *pruned = found.arms
    assert len(pruned) == 4
    assert len({arm.parameters for arm in pruned}) == 1
    assert pruned[0].macs < 0.4 * dense.macs == 0.4 * quantized.macs
    assert all(
        arm.accuracy.value > 85 and arm.latency_ms.value > 0 and arm.memory_bytes for arm in found.arms
    )
    scales = activation_scales(recorded["quantize only", 0])
    assert (
        activation_scales(recorded[FROZEN, 0.5]) == scales != activation_scales(recorded[RECALIBRATED, 0.5])
    )
    by_seed = {arm.name: np.array(arm.by_seed) for arm in found.arms}
    assert found.contrasts[0].points.value == pytest.approx(
        (by_seed[PRUNE_FIRST] - by_seed[RECALIBRATED]).mean()
    )
    saved = json.loads((found.folder / "study.json").read_text())
    assert saved["format"] == 1
    assert Study.model_validate(saved).arms == found.arms
    assert found.findings[0] in (found.folder / "study.md").read_text()


def test_order_copes_with_a_graph_that_the_repair_changes(options, digits):
    """The repair gives the second layer a bias, and that changes which tensors are quantized."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.Flatten(1, 2), nn.Linear(8, 64), nn.ReLU(), nn.Linear(64, 10, bias=False))
    found = edgeprune.study("order", **options | {"model": net, "data": digits[0][0]}, ratio=0.5)
    assert any("no scale to freeze" in note for note in found.notes)
    assert found.arms[-2].accuracy.value == pytest.approx(found.arms[-1].accuracy.value, abs=5)


@pytest.mark.parametrize("target", ["cpu", "jetson-orin-nx"])
def test_quantizing_first_uses_the_grid_that_is_deployed(model, digits, target):
    target, example = load_target(target), (torch.from_numpy(digits[0][0][:1]),)
    dense = network.capture(nn.Sequential(model[0], model[2], model[3]), example)
    rounded = with_rounded_weights(dense, target)
    deployed = quantize.draft(graph.export(dense, example, target.opset), target, "int8")
    steps, weight = tensors(deployed).values(), rounded.get_parameter("2.weight").detach().numpy()
    integers = next(array for array in steps if array.shape == weight.shape and array.dtype == np.int8)
    scale = np.abs(weight).max((1, 2, 3), keepdims=True) / np.abs(integers).max()
    assert np.abs(weight / scale - np.rint(weight / scale)).max() < 1e-3
    assert np.mean(np.rint(weight / scale) == integers) > 0.9  # The target may keep its scales in FP16.
    assert not np.array_equal(weight, model[3].weight.detach().numpy())


def test_ratios_without_a_device_skip_what_removes_nothing_and_draw_a_page(options):
    found = edgeprune.study(
        "ratios", **options | {"target": "jetson-orin-nx"}, ratio=[0.001, 0.5], samples=100
    )
    assert [arm.level for arm in found.arms] == [0, 0, 0.5]
    assert any(note.startswith("Ratio 0.001 is left out") for note in found.notes)
    assert (found.samples, found.arms[-1].simulated, found.arms[-1].latency_ms) == (100, True, None)
    found.recipe["model"] = found.command = found.notes[0] = MARKUP
    (path := found.folder.resolve() / "report.html").write_text(study_page(found), encoding="utf-8")
    with chromium() as browser, opened(browser, path, "dark", 380) as page:
        assert page.locator("img, script").count() == 0
        assert page.locator(".lead").inner_text() == found.findings[0]
        assert (page.locator(".plot .mark").count(), page.locator(".ranges .mark").count()) == (3, 1)


def test_a_study_with_no_level_left_fails(options):
    with pytest.raises(InputError, match="Nothing was pruned"):
        edgeprune.study("criteria", **options, ratio=0.001)


def test_scope_by_sparsity_is_even_only_when_local(options, recorded):
    edgeprune.study("scope", **options | {"target": "jetson-orin-nx"}, sparsity=0.6, precision="fp32")
    local, together = (
        [np.mean(array == 0) for array in tensors(recorded[name, 0.6]).values() if array.ndim > 1]
        for name in ("local", "global")
    )
    assert local == pytest.approx([0.6] * 3, abs=0.01)
    assert max(together) - min(together) > 0.1


def test_criteria_are_scored_before_and_after_recovery(options):
    scores = {arm.name: arm.accuracy.value for arm in edgeprune.study("criteria", **options, ratio=0.75).arms}
    assert len(scores) == 13
    for name in ("obs", "taylor", "l1", "l2", "bn", "random"):
        assert scores[name] > scores[f"{name}, before recovery"] + 5


def test_lottery_arms_share_their_masks_and_its_command_repeats_it(options, digits, recorded):
    np.savez("digits.npz", x=digits[0][0], y=digits[0][1])
    with open("net.py", "w") as file:
        file.write(
            "from torch.nn import *\nnet = lambda: Sequential(Flatten(), Linear(64, 32), ReLU(), Linear(32, 10))"
        )
    sources = {"model": "net.py:net", "data": "digits.npz"}
    found = edgeprune.study("lottery", **options | sources, sparsity=[0.5, 0.8], epochs=5, rewind=0.2)
    early, ticket, control = (
        np.concatenate([array.ravel() for array in tensors(recorded[key]).values() if array.ndim > 1])
        for key in (("rewound", 0.5), ("rewound", 0.8), ("reinitialised", 0.8))
    )
    assert np.mean(ticket == 0) == pytest.approx(0.8, abs=0.01)
    assert np.array_equal(ticket == 0, control == 0)
    assert not ticket[early == 0].any()
    assert np.corrcoef(early, ticket)[0, 1] > 0.6 > np.corrcoef(early, control)[0, 1]
    assert found.arms[0].accuracy.value > 75

    result = CliRunner().invoke(app, [*shlex.split(found.command)[1:], "--out", "again"])
    assert result.exit_code == 0, result.exception
    assert found.findings[0] in result.stdout


def test_a_reinitialised_network_keeps_nothing_that_it_learnt(model, digits):
    net = network.capture(model, (torch.from_numpy(digits[0][0][:1]),))
    fresh = lottery.reinitialised(net, torch.Generator().manual_seed(0)).state_dict()
    for name, value in (
        ("1.weight", 1),
        ("1.bias", 0),
        ("1.running_mean", 0),
        ("1.running_var", 1),
        ("7.bias", 0),
    ):
        assert (fresh[name] == value).all()
    assert abs(np.corrcoef(fresh["3.weight"].ravel(), net.state_dict()["3.weight"].ravel())[0, 1]) < 0.05

"""Timings correct the models, and a GPU's are kept."""

from types import SimpleNamespace

import numpy as np
import pytest
from torch import nn

from edgeprune.latency import timings
from edgeprune.latency.correction import corrected
from edgeprune.latency.cpu import TYPICAL_MS, CpuCost
from edgeprune.latency.estimator import Estimator
from edgeprune.latency.stages import Models, settle
from edgeprune.models import prepare_alone
from edgeprune.prune.channels import analyse
from edgeprune.recipe import Recipe
from edgeprune.records import Speed
from edgeprune.target import load_target
from tests.latency.nets import cost_on

ORIN = Estimator.assumed(load_target("jetson-orin-nano"))


def test_coefficients_are_learnt_from_timings():
    random = np.random.default_rng(0)
    true = 3 * TYPICAL_MS * random.uniform(0.5, 2, len(TYPICAL_MS))
    work = random.uniform(0, 1, (40, len(TYPICAL_MS))) ** 4 / TYPICAL_MS
    found = corrected(TYPICAL_MS, work[:30].__matmul__, work[:30] @ true, 0.7)
    np.testing.assert_allclose(work[30:] @ found, work[30:] @ true, rtol=0.05)


def test_one_timing_sets_the_scale(net):
    for cost in (CpuCost(), cost_on("jetson")):
        assert cost.timed(net, 7).predict(net) == pytest.approx(7, rel=1e-3)


def test_a_kept_timing_corrects_other_models_in_its_own_setting_alone(net):
    others = [
        ("jetson-orin-nx", "fp16", {}),
        ("jetson-orin-nano", "int8", {}),
        ("jetson-orin-nano", "fp16", {"power_mode": "15W"}),
        ("jetson-orin-nano", "fp16", {"tensorrt_version": "8.6"}),
    ]

    def estimates():
        costs = [cost_on("jetson"), *(cost_on(name, precision, **keys) for name, precision, keys in others)]
        return np.array([cost.layer_ms(784, 9, 128, 128) for cost in costs])

    before, ms = estimates(), ORIN.cost("fp16").predict(net)
    ORIN.keep(net, "fp16", 9 * ms)
    ORIN.keep(net, "fp16", 2 * ms)
    np.testing.assert_allclose(estimates() / before, [2, 1, 1, 1, 1], rtol=1e-3)
    assert "1 of your own timings" in ORIN.caveat("fp16")


def test_only_the_newest_whole_timings_are_used(net, tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "MAX_TIMINGS", 3)
    for batch_size in range(1, 6):
        ORIN._replace(batch_size=batch_size).keep(net, "fp16", batch_size)
    cut, _, _ = (tmp_path / "cache/timings").iterdir()
    cut.write_text(cut.read_text()[:50])
    assert len(ORIN.cost("fp16").timings) == 2


def device_double(name, connected, device_tree="", power_mode=None, **gpu):
    found = {"capability": (8, 6), "multiprocessors": None, "max_mhz": None, "gb_per_s": None} | gpu
    facts = SimpleNamespace(
        fits=lambda _: connected,
        name="A card",
        device_tree=device_tree,
        power_mode=power_mode,
        gpu=SimpleNamespace(**found),
    )
    return SimpleNamespace(target=load_target(name), facts=facts, can_run=connected)


def found_on(device):
    return Estimator.found(device.target, device.facts)


def test_what_is_found_replaces_what_is_assumed():
    tree = "nvidia,p3768-0000+p3767-0001 nvidia,p3767-0001 nvidia,tegra234"
    board = found_on(device_double("jetson", True, tree, "10W")).gpu
    assert (str(board), *board[3:]) == ("Jetson Orin NX 8GB (10W)", 4, 612, 68)
    own = found_on(device_double("jetson", True, tree, "MINE", multiprocessors=6, max_mhz=510)).gpu
    assert (own.power_mode, *own[3:]) == ("MINE", 6, 510, 102)
    card = found_on(device_double("nvidia-gpu", True, multiprocessors=82, gb_per_s=936))
    assert (card.gpu.name, card.gpu.multiprocessors, card.gpu.gb_per_s, card.error) == (
        "A card",
        82,
        936,
        None,
    )
    assert found_on(device_double("jetson", False, multiprocessors=82)).gpu == ORIN.gpu


def settled(net, device, latency):
    names = {"baseline": "fp32", "quantized baseline": "int8", "final": "fp16"}
    stages = [SimpleNamespace(name=name, precision=one, latency=latency) for name, one in names.items()]
    return stages, settle(
        found_on(device), Recipe(model=None, data=None, target="jetson"), Models(net, net), stages
    )


def test_with_no_board_each_stage_is_estimated_at_its_own_precision(net):
    stages, (note,) = settled(net, device_double("jetson", False), None)
    assert [one.latency.ms for one in stages] == [ORIN.cost(one.precision).predict(net) for one in stages]
    assert {one.latency.basis for one in stages} == {"estimated"} and "Orin Nano 8GB (MAXN_SUPER)" in note
    assert not ORIN.cost("fp16").timings


def test_a_builds_measurements_correct_a_later_build_with_no_board(net):
    board = device_double("jetson", True, "nvidia,p3767-0005", "MAXN_SUPER")
    settled(net, board, Speed(ms=5, low_ms=4.9, high_ms=5.1, basis="measured"))
    stages, _ = settled(net, device_double("jetson", False), None)
    assert [one.latency.ms for one in stages] == pytest.approx([5] * 3, rel=1e-3)


def test_a_cache_that_cannot_be_written_costs_no_build(net, tmp_path):
    (tmp_path / "cache").write_text("")
    ORIN.keep(net, "fp16", 1)
    assert not ORIN.cost("fp16").timings


def test_a_cpu_gains_next_to_nothing_below_its_alignment():
    def net(width):
        layers = (nn.Conv2d(a, b, 3, padding=1) for a, b in ((32, width), (width, width), (width, 32)))
        return prepare_alone(nn.Sequential(nn.Conv2d(3, 32, 1), *layers), input_size=(32, 32))

    cost, wide = CpuCost(narrowest=16), net(32)
    at_32, at_16, at_8 = map(cost.predict, (wide, net(16), net(8)))
    assert at_32 > 1.3 * at_16 and at_8 == pytest.approx(at_16, rel=0.01)
    rows = cost.costs(wide, analyse(wide))
    assert rows.ms(np.array([32, 8, 8]), np.arange(len(rows.nodes))).sum() == pytest.approx(at_8)

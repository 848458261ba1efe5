"""--max-drop always holds on val, and no class is given up."""

import numpy as np
import pytest
import torch

import edgeprune
from edgeprune import graph, quantize
from edgeprune.network.core import clone
from edgeprune.search import loop
from edgeprune.search.pruner import Pruner
from tests.nets import stripes


def top1(path, x, y):
    return 100 * (graph.Runner(graph.load(path))([x])[0].argmax(1) == y).mean()


def with_head_bias(monkeypatch, change):
    """Every training now ends by adding `change` to the classes' scores."""
    fine_tune = Pruner.fine_tune

    def biased(*args, **kwargs):
        student = fine_tune(*args, **kwargs)
        (net := clone(student.net)).get_parameter("3.2.bias").data += torch.tensor(change)
        return student._replace(net=net)

    monkeypatch.setattr(Pruner, "fine_tune", biased)


def test_when_every_candidate_is_ruined_the_quantized_baseline_is_returned(build, monkeypatch):
    with_head_bias(monkeypatch, [1e3, 0, 0, 0])
    report = build(ratio=None, epochs=0.5, target="cpu-arm64")
    assert report.passed and (report.final.precision, report.final.macs) == ("int8", report.baseline.macs)
    assert min(trial.drop for trial in report.trials) > 50 and not any(
        trial.chosen for trial in report.trials
    )


@pytest.mark.parametrize("precision, final", [("auto", "fp16"), ("int8", "int8")])
def test_when_int8_is_ruined_too_float_is_returned_unless_int8_was_asked_for(
    build, monkeypatch, precision, final
):
    finish = quantize.passes.finish

    def ruined(model, target, precision, *rest):
        finished = finish(model, target, precision, *rest)
        for tensor in finished.graph.initializer:
            if precision == "int8" and tensor.dims == [4]:
                tensor.raw_data = np.float32([1e3, 0, 0, 0]).tobytes()
        return finished

    monkeypatch.setattr(quantize.passes, "finish", ruined)
    report = build(ratio=None, target="jetson", precision=precision)
    assert (report.final.precision, report.passed) == (final, precision == "auto")


def test_val_chooses_and_test_is_only_reported_on(build, tmp_path, on_the_cpu):
    train, val, (x, y) = stripes(600, 1), stripes(200, 2), stripes(100, 3)
    options = {"ratio": None, "epochs": 0.5, "target": "cpu-arm64", "max_drop": 2}
    report = build(**options, data=(train, val, (x, y)))
    assert report.chosen_on == "val" and report.final.macs < report.baseline.macs
    for split, drop in ((val, report.final.drop), ((x, y), report.test.drop)):
        before, after = (top1(report.folder / name, *split) for name in ("baseline.onnx", "model.onnx"))
        assert drop.low < before - after == pytest.approx(drop.points) and drop.high > drop.points
    other = build(**options, data=(train, val, (x, (y + 1) % 4)), out=tmp_path / "other")
    assert (other.folder / "model.onnx").read_bytes() == (report.folder / "model.onnx").read_bytes()
    assert other.test.final.value < 10


def test_a_small_val_is_named_as_such(build):
    assert "too small to resolve" in " ".join(build(ratio=None, target="cpu-arm64", max_drop=0.5).notes)


def test_another_goal_starts_from_the_finished_candidates_and_the_same_goal_trains_nothing(
    build, monkeypatch
):
    options = {"ratio": None, "epochs": 0.5, "target": "cpu-arm64"}
    first = build(**options, max_drop=2)
    with monkeypatch.context() as patch:
        patch.setattr(loop.Search, "_round", None)
        assert build(**options, max_drop=2).final == first.final
    looser = build(**options, max_drop=20)
    earlier = [trial.macs for trial in looser.trials if not trial.seconds]
    assert earlier == [trial.macs for trial in first.trials] and looser.final.macs <= first.final.macs


def test_a_ruined_model_fails_the_default_check_and_replaces_no_good_one(build):
    good = (build(target="cpu-arm64").folder / "model.onnx").read_bytes()
    report = build(target="cpu-arm64", ratio=0.9, repair="none", importance="random")
    assert not report.passed and "with 10 allowed" in report.checks[0].detail
    assert report.folder.name == "missed-goal" and (report.folder.parent / "model.onnx").read_bytes() == good


def with_rare_class(count, seed):
    x, y = stripes(count, seed)
    kept = (y != 3) | (np.arange(count) < count // 50)
    return x[kept], y[kept]


@pytest.mark.parametrize("ratio", [0.5, None])
def test_a_rare_class_is_never_given_up_silently(build, monkeypatch, ratio):
    with_head_bias(monkeypatch, [0, 0, 0, -1e3])
    data = with_rare_class(600, 1), with_rare_class(1200, 2)
    report = build(data=data, ratio=ratio, epochs=0.5, max_drop=5, target="cpu-arm64")
    rare = report.classes[3]
    assert rare.support == 6 and rare.baseline == 100 and report.checks[0].passed
    if ratio:
        assert rare.abandoned and not report.passed and report.checks[1].name == "classes"
        assert sum((one.label, one.baseline) == ("3", "3") for one in report.changed) == 6
    else:
        assert report.passed and rare.final > 50


def test_data_that_lack_some_of_the_models_classes_are_refused_for_pruning(build):
    x, y = stripes(400)
    options = {"data": (x[y < 3], y[y < 3]), "target": "cpu-arm64"}
    with pytest.raises(edgeprune.InputError, match=r"1 of the model's 4 classes \(3\)"):
        build(**options)
    assert build(**options, ratio=0).passed
    assert "no samples in val" in " ".join(build(**options, allow_missing_classes=True).notes)
    assert build(data=(stripes(200, 1), options["data"]), target="cpu-arm64").passed

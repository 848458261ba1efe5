import json
import shlex
import subprocess
import sys

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import edgeprune
from edgeprune import cache, graph
from edgeprune.pipeline import pruning
from edgeprune.records import read_report
from edgeprune.report import gathering
from tests.device.sshd import HOST, serving
from tests.nets import Net, classifier, conv, stripes


def test_a_build_writes_a_model_that_works_and_loads_elsewhere(build, trained, tmp_path):
    before = {name: tensor.clone() for name, tensor in trained.state_dict().items()}
    report = build(epochs=1, max_drop=3, precision="int8")
    torch.testing.assert_close(trained.state_dict(), before)
    assert report.checks[0].passed and read_report(report.folder) == report
    assert [layer.width_after for layer in report.layers] == [16, 16, 16, 32, 4]
    assert all(stage.latency.ms > 0 and stage.memory_bytes >= 0 for stage in report.stages)
    assert report.parity.keys() == {"export", "simplify", "opset", "quantize"}
    x, y = stripes(200, seed=5)
    (deployed,) = graph.Runner(graph.load(report.folder / "model.onnx"))([x])
    assert (deployed.argmax(1) == y).mean() > 0.95
    np.save(tmp_path / "x.npy", x)
    script = """import edgeprune, numpy, sys, torch
net, x = edgeprune.load(sys.argv[1]), torch.from_numpy(numpy.load("x.npy"))
numpy.save("y.npy", net(x).detach())
net.train()(x).sum().backward()
assert all(parameter.grad.any() for parameter in net.parameters())"""
    subprocess.run([sys.executable, "-c", script, report.folder], cwd=tmp_path, check=True)
    assert np.linalg.norm(np.load(tmp_path / "y.npy") - deployed) < 0.05 * np.linalg.norm(deployed)


def test_one_seed_gives_one_model(build):
    def weights(seed):
        cache.clear()
        return (build(target="jetson", epochs=0.5, seed=seed).folder / "model.onnx").read_bytes()

    assert weights(0) == weights(0) != weights(1)


def test_rtx_builds_an_engine_with_no_gpu(build):
    pytest.importorskip("tensorrt_rtx")
    report = build(target="rtx", batch_size=2)
    assert (report.folder / "model.engine").stat().st_size > 10_000
    model = onnx.load(report.folder / "model.onnx")
    assert (
        report.final.precision == "int8" and model.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    )


def test_jetson_out_of_reach_says_so_and_leaves_a_bundle(build):
    report = build(target="jetson-nano", ratio=None, speedup=1.2)
    assert (report.final.precision, report.final.latency.basis) == ("fp16", "estimated")
    assert report.passed and report.checks[1].passed is None
    assert "nothing is measured on the target" in " ".join(report.notes)
    assert (report.folder / "bundle" / "run.py").exists() and not (report.folder / "model.engine").exists()


def test_a_cut_link_costs_no_training(build, tmp_path, monkeypatch):
    with serving(tmp_path / "board", monkeypatch) as server:
        prune = pruning.prune_to_ratio
        monkeypatch.setattr(pruning, "prune_to_ratio", lambda rounds: (prune(rounds), server.cut())[0])
        with pytest.raises(edgeprune.DeviceError):
            build(host=HOST)
        monkeypatch.setattr(pruning, "prune_to_ratio", None)
        report = build(host=HOST)
    assert report.final.latency.basis == "measured" and report.final.macs < report.baseline.macs / 3


@pytest.mark.parametrize("search_rounds", [None])
def test_the_default_goal_gives_no_model_slower_than_quantizing(build):
    report = build(ratio=None, epochs=1)
    assert len(report.trials) == 5 and report.checks[0].passed
    assert report.final.latency.ms <= report.stages[1].latency.ms


def test_a_missed_goal_says_what_would_pass(build):
    report = build(target="jetson", ratio=0.9, repair="none", importance="random", max_drop=1)
    assert (
        not report.passed
        and "accept this model with --max-drop" in report.checks[0].detail
        and (report.folder / "model.onnx").exists()
    )


@pytest.mark.parametrize("sparsity", [0.5, "2:4"])
def test_zeros_reach_the_deployed_model(build, sparsity):
    report = build(target="jetson-agx-orin", ratio=None, sparsity=sparsity, epochs=0.5, rounds=2)
    assert [round(layer.sparsity, 2) for layer in report.layers][1:] == [0.5] * 4
    arrays = map(onnx.numpy_helper.to_array, onnx.load(report.folder / "model.onnx").graph.initializer)
    assert (max(arrays, key=np.size) == 0).mean() >= 0.5


def test_slimming_with_batch_norm_repair_keeps_the_batch_norms(build):
    report = build(
        target="jetson", importance="bn", bn_sparsity_epochs=1, repair="bn", scope="global", epochs=1
    )
    assert (
        "0.1.running_var" in edgeprune.load(report.folder).state_dict() and report.final.accuracy.value > 90
    )


def test_an_onnx_file_is_quantized_and_not_pruned(build, tmp_path):
    source = build(target="jetson").folder / "baseline.onnx"
    report = build(model=source, ratio=None, target="rtx", out=tmp_path / "again")
    assert report.final.macs == report.baseline.macs and report.final.precision == "int8"
    with pytest.raises(edgeprune.InputError, match="not pruned"):
        build(model=source, out=tmp_path / "again")


def test_a_model_with_maps_for_outputs_needs_no_labels(build):
    torch.manual_seed(0)
    model = Net(
        lambda m, x: {"map": m.b(y := m.a(x)), "sum": m.c(y.mean((2, 3)))},
        a=conv(3, 64),
        b=nn.Conv2d(64, 2, 1),
        c=nn.Linear(64, 3),
    )
    report = build(model=model, data=stripes(300)[0], ratio=0.25, epochs=2, target="jetson")
    assert report.final.accuracy.metric == "closeness" and report.final.accuracy.value > 85


@pytest.mark.parametrize(
    "options, cause",
    [
        ({"ratio": 0.01}, "Nothing was pruned"),
        ({"model": nn.Sequential(nn.Flatten(), nn.Linear(768, 4))}, "guessing"),
        ({"exclude": ["nothing"]}, "matches no layer"),
        ({"keep_float": ["nothing"]}, "matches no layer"),
        ({"target": "jetson-nano", "precision": "int8"}, "does not run int8"),
        ({"sparsity": "2:4"}, "no 2:4 kernels"),
    ],
)
def test_bad_requests_are_refused_and_leave_nothing(build, options, cause, tmp_path):
    with pytest.raises(edgeprune.InputError, match=cause):
        build(**options)
    assert not (tmp_path / "out").exists()


def test_train_then_build_from_a_recipe_on_the_command_line(command, agent_double, stripes_file, tmp_path):
    (tmp_path / "net.py").write_text(
        "from torch import nn\n"
        "def make(): return nn.Sequential(nn.Conv2d(3, 16, 5), nn.ReLU(), "
        "nn.AdaptiveMaxPool2d(1), nn.Flatten(), nn.Linear(16, 7))"
    )
    trained = command("train", "--model", "net.py:make", "--data", stripes_file, "--epochs", 4)
    assert trained.returncode == 0, trained.stderr
    recipe = f"model = 'edgeprune-train'\ndata = '{stripes_file}'\nratio = 0.5\nepochs = 0\nexclude = ['4']\n"
    (tmp_path / "edgeprune.toml").write_text(recipe)
    built = command("build", "--target", "jetson")
    assert built.returncode == 0 and "Nothing was measured" in built.stdout, built.stderr
    report = json.loads((tmp_path / "edgeprune-build" / "report.json").read_text())
    assert report["format"] == 1 and report["stages"][0]["accuracy"]["value"] > 90
    assert {"--ratio", "0.5", "--exclude", "jetson"} <= set(shlex.split(report["command"]))


@pytest.mark.parametrize(
    "words, cause",
    [
        (["--taget", "cpu"], "--target"),
        (["--target", "jetsen"], "Did you mean 'jetson'"),
        (["--target", "cpu", "--data", "missing"], "missing"),
        (["--target", "cpu", "--data", "."], "no "),
    ],
)
def test_mistakes_exit_2(command, words, cause):
    result = command("build", "--model", "timm:resnet18", "--data", "digits", *words)
    assert result.returncode == 2 and cause in result.stderr and "Traceback" not in result.stderr


def test_the_demo_ends_with_a_table(command, monkeypatch):
    """This build is measured by the real agent, in the fewest rounds."""
    monkeypatch.setattr(gathering, "MEASURING_SECONDS", 0.01)
    result = command("demo")
    assert result.returncode == 0, result.stdout + result.stderr
    assert "baseline" in result.stdout and "final" in result.stdout


def test_inspect_gives_groups_blocks_and_reasons():
    found = edgeprune.inspect(model=classifier(), input_size=16)
    assert [group.layers for group in found.groups] == [("0.0", "1.body.1.0"), ("1.body.0.0",), ("2.0",)]
    assert found.layers[-1].frozen == "sets the shape of an output" and len(found.blocks) == 1


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_pruning_and_training_run_on_cuda(build):
    torch.cuda.reset_peak_memory_stats()
    assert build(epochs=2, max_drop=3).passed and build(ratio=None, speedup=1.3, epochs=1).trials
    assert torch.cuda.max_memory_allocated() > 0

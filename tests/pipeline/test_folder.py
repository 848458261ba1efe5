import pytest

from edgeprune.errors import InputError
from edgeprune.pipeline.folder import output_folder


def run(path, text, names=("model.onnx", "report.json"), passed=True, kind="build", sources=()):
    with output_folder(path, kind, sources) as out:
        for name in names:
            (out.staged / name).write_text(text)
        out.publish(passed)


def visible(path):
    return {file.name: file.read_text() for file in path.iterdir() if file.is_file() and file.name[0] != "."}


def test_a_rerun_replaces_its_own_files_and_no_others(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    run(tmp_path, "old", ("model.onnx", "model.engine"))
    run(tmp_path, "new")
    assert visible(tmp_path) == {"notes.txt": "mine", "model.onnx": "new", "report.json": "new"}


def test_a_good_result_outlives_a_failure_and_a_miss(tmp_path):
    run(tmp_path, "good")
    with pytest.raises(KeyboardInterrupt), output_folder(tmp_path, "build", ()) as out:
        (out.staged / "model.onnx").write_text("half")
        raise KeyboardInterrupt
    run(tmp_path, "missed", passed=False)
    assert set(visible(tmp_path).values()) == {"good"}
    assert set(visible(tmp_path / "missed-goal").values()) == {"missed"}


def test_a_failed_first_run_leaves_no_folder(tmp_path):
    with pytest.raises(InputError), output_folder(tmp_path / "out", "build", ()):
        raise InputError
    assert not (tmp_path / "out").exists()


def test_nothing_of_the_users_is_overwritten(tmp_path):
    (tmp_path / "model.onnx").write_text("mine")
    with pytest.raises(InputError, match="did not write"):
        run(tmp_path, "new")
    run(tmp_path / "a", "built")
    with pytest.raises(InputError, match="is an input"):
        run(tmp_path / "a", "new", sources=[tmp_path / "a" / "model.onnx"])
    with pytest.raises(InputError, match="results of a build"):
        run(tmp_path / "a", "new", kind="training")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with output_folder(tmp_path, "build", ()) as first:
        with pytest.raises(InputError, match="Another run"):
            run(tmp_path, "second")
        assert first.staged.is_dir()

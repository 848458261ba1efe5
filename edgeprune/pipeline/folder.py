"""The output folder. Results are made in a scratch folder, and moved in only when they are all there."""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from edgeprune.errors import DeviceError, InputError, StageError
from edgeprune.files import write_text

MANIFEST = ".edgeprune.json"  # Lists what edgeprune put in the folder. Nothing else is ever replaced.
MISSED, UNFINISHED = "missed-goal", "unfinished"
_WORK = ".edgeprune-work"
_SHARED = ("preprocess.json", "anchors.npy", "reference.npz", "reference.png")
_RESULTS = {
    "build": (
        "model.onnx",
        "baseline.onnx",
        "model.engine",
        "pruned",
        "bundle",
        "plan.json",
        "report.json",
        "report.html",
        *_SHARED,
    ),
    "training": ("model", *_SHARED),
    "study": ("study.json", "study.md", "report.html"),
}


class OutputFolder:
    def __init__(self, path: Path, kind: str) -> None:
        self.path, self.kind = path, kind
        self.scratch = path / _WORK / "scratch"  # For files that are no results.
        self.staged = path / _WORK / "staged"
        self.unfinished: Path | None = None  # Where the trained model is, until the results are published.

    def destination(self, passed: bool) -> Path:
        """A miss never replaces a result that met its goal."""
        return self.path / MISSED if not passed and _manifest(self.path).get("passed") else self.path

    def publish(self, passed: bool = True) -> None:
        self._install(self.staged, self.destination(passed), passed)
        if self.kind == "build" and _manifest(unfinished := self.path / UNFINISHED):
            self._install(Path(tempfile.mkdtemp(dir=self.scratch)), unfinished, False)
            (unfinished / MANIFEST).unlink()
            with suppress(OSError):  # The user has put something in it.
                unfinished.rmdir()

    def publish_unfinished(self) -> None:
        """Copy what is staged to where a failure cannot lose it, and where it replaces no finished result."""
        self.unfinished = (
            self.path / UNFINISHED if "report.json" in _manifest(self.path).get("names", []) else self.path
        )
        copy = shutil.copytree(self.staged, tempfile.mkdtemp(dir=self.scratch), dirs_exist_ok=True)
        self._install(Path(copy), self.unfinished, False)

    def _install(self, source: Path, folder: Path, passed: bool) -> None:
        folder.mkdir(exist_ok=True)
        old, new = _manifest(folder).get("names", []), sorted(path.name for path in source.iterdir())
        _write_manifest(folder, self.kind, {*old, *new}, passed=False)
        with tempfile.TemporaryDirectory(dir=self.scratch) as discarded:
            # The report leaves first and arrives last, so a folder that has one is whole.
            for name in sorted(set(old) & set(_RESULTS[self.kind]), key=lambda name: name != "report.json"):
                with suppress(FileNotFoundError):
                    (folder / name).replace(Path(discarded, name))
            for name in sorted(new, key=lambda name: name == "report.json"):
                (source / name).replace(folder / name)
        _write_manifest(folder, self.kind, new, passed)


@contextmanager
def output_folder(path: Path, kind: str, sources: Iterable[object]) -> Iterator[OutputFolder]:
    """Claim `path` for one run. `sources` are the run's inputs, none of which may be overwritten."""
    path = path.expanduser()
    _check(path, kind, sources := list(sources))
    if kind == "build":
        _check(path / UNFINISHED, kind, sources)
        if (path / UNFINISHED / "report.json").exists():
            raise InputError(f"{path / UNFINISHED} holds a finished build. Rename it, or give another --out.")
    existed = path.exists()
    try:
        (path / _WORK).mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / _WORK / "lock").acquire(timeout=0)
    except Timeout:
        raise InputError(f"Another run is writing to {path}. Wait for it, or give another --out.") from None
    except OSError as error:
        raise InputError(f"Cannot write to {path}: {error.strerror}. Give another --out.") from error
    folder = OutputFolder(path, kind)
    with lock:
        try:
            for part in (folder.scratch, folder.staged):
                shutil.rmtree(part, ignore_errors=True)  # What a killed run left.
                part.mkdir()
            yield folder
        except (DeviceError, StageError) as error:
            if folder.unfinished is None:
                raise
            raise type(error)(
                f"{error}\nThe model as far as it was made is in {folder.unfinished}."
            ) from error
        finally:
            shutil.rmtree(path / _WORK, ignore_errors=True)
            if not existed and not any(path.iterdir()):
                path.rmdir()


def _check(path: Path, kind: str, sources: Iterable[object]) -> None:
    if (held := _manifest(path).get("kind", kind)) != kind:
        raise InputError(
            f"{path} holds the results of a {held}, which this {kind} would replace. Give another --out."
        )
    ours = _manifest(path).get("names", [])
    if foreign := [name for name in _RESULTS[kind] if (path / name).exists() and name not in ours]:
        raise InputError(f"{path} has a {foreign[0]} that edgeprune did not write. Give another --out.")
    replaced = {(path / name).resolve() for name in ours}
    for source in (Path(source).resolve() for source in sources if isinstance(source, str | Path)):
        if replaced & {source, *source.parents, source / "pruned", source / "model"}:
            raise InputError(f"The results would replace {source}, which is an input. Give another --out.")


def _manifest(folder: Path) -> dict:
    path = folder / MANIFEST
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _write_manifest(folder: Path, kind: str, names: Iterable[str], passed: bool) -> None:
    write_text(
        folder / MANIFEST, json.dumps({"format": 1, "kind": kind, "names": sorted(names), "passed": passed})
    )

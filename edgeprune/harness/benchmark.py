"""The `bench` verb: models by targets by batch sizes."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from edgeprune.device import Device, connect
from edgeprune.errors import InputError
from edgeprune.files import validated, write_text
from edgeprune.harness.accuracy import score, unpruned
from edgeprune.harness.measurement import latency_ratio
from edgeprune.harness.paths import PathLike, check_outputs, model_file
from edgeprune.harness.results import BenchEntry, BenchResult
from edgeprune.harness.rounds import measure
from edgeprune.harness.settings import Settings
from edgeprune.harness.statistics import ROUNDS_FOR_A_VERDICT
from edgeprune.target import load_target


def bench(
    model: PathLike | Sequence[PathLike],
    target: PathLike | Sequence[PathLike],
    *,
    host: str | None = None,
    data: PathLike | None = None,
    seconds: float = 5,
    batch_sizes: Sequence[int] = (1,),
    fps: float | None = None,
    profile: bool = False,
    json: PathLike | None = None,
) -> BenchResult:
    """Measure ONNX files, engines or build folders. `seconds` is for each model, target and batch size."""
    options = {"host": host, "seconds": seconds, "batch_sizes": batch_sizes, "fps": fps}
    settings = validated(Settings, options, "bench")
    models = {str(name): model_file(name) for name in _listed(model, "model")}
    targets = [load_target(name) for name in _listed(target, "target")]
    check_outputs([json], [*models.values(), data])
    entries: list[BenchEntry] = []
    notes: list[str] = []
    for one in targets:
        with connect(one, host) as device:
            found, data_notes = _on_device(models, device, settings, data, profile)
            entries += found
            notes += device.notes + data_notes
    notes += [note for entry in entries for note in _late_frames(entry, settings)]
    result = BenchResult(entries=entries, notes=list(dict.fromkeys(notes)))
    if json is not None:
        write_text(Path(json), result.model_dump_json() + "\n")
    return result


def _listed(names: PathLike | Sequence[PathLike], kind: str) -> Sequence[PathLike]:
    if not names:
        raise InputError(f"Name at least one {kind}.")
    return [names] if isinstance(names, str | os.PathLike) else names


def _on_device(
    models: Mapping[str, Path], device: Device, settings: Settings, data: PathLike | None, profile: bool
) -> tuple[list[BenchEntry], list[str]]:
    accuracy, notes = {}, []
    first = next(iter(models.values()))
    if data is not None:
        for name, path in models.items():
            reference = first if len(models) > 1 else unpruned(path)
            accuracy[name], data_notes = score(path, data, device, settings.batch_sizes[0], reference)
            notes += data_notes
    entries = [entry for size in settings.batch_sizes for entry in _timed(models, device, settings, size)]
    for entry in entries:
        entry.accuracy = accuracy.get(entry.model)
        if profile:
            with device.open(models[entry.model], batch_size=entry.measurement.batch_size) as session:
                entry.layers = session.profile()
    return entries, notes


def _timed(
    models: Mapping[str, Path], device: Device, settings: Settings, batch_size: int
) -> list[BenchEntry]:
    measured = measure(
        models,
        device,
        seconds=settings.seconds * len(models),
        batch_size=batch_size,
        interval_ms=settings.interval_ms,
        min_rounds=ROUNDS_FOR_A_VERDICT,
    )
    # Read after the work, so that clocks and temperature are those of a busy device.
    setup = settings.on(device)
    entries = [BenchEntry(model=name, setup=setup, measurement=one) for name, one in measured.items()]
    for entry in entries[1:]:
        entry.ratio = latency_ratio(entry.measurement.rounds, entries[0].measurement.rounds)
    return entries


def _late_frames(entry: BenchEntry, settings: Settings) -> list[str]:
    samples = [ms for one in entry.measurement.rounds for ms in one.total_ms]
    late = sum(ms > settings.interval_ms for ms in samples)
    if not (settings.fps and late):
        return []
    return [
        f"{entry.model} on {entry.setup.target}: {late} of {len(samples)} runs took longer than "
        f"the {settings.interval_ms:.3g} ms between frames."
    ]

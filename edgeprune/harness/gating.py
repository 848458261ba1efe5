"""The `gate` verb: check the request, judge the model, write the reports."""

from collections.abc import Sequence
from pathlib import Path

from edgeprune.device import connect
from edgeprune.errors import InputError
from edgeprune.files import validated, write_text
from edgeprune.harness import ci
from edgeprune.harness.judging import LimitChecker
from edgeprune.harness.limits import QUANTITIES, RELATIVE, SCORED, Limits, overall
from edgeprune.harness.paths import PathLike, check_outputs, model_file
from edgeprune.harness.results import BenchEntry, GateResult, stored_baseline
from edgeprune.harness.settings import Settings
from edgeprune.target import load_target


def gate(
    model: PathLike,
    target: PathLike,
    *,
    baseline: PathLike | None = None,
    host: str | None = None,
    data: PathLike | None = None,
    seconds: float = 15,
    batch_size: int = 1,
    fps: float | None = None,
    json: PathLike | None = None,
    junit: PathLike | None = None,
    markdown: PathLike | None = None,
    **limits: float | None,
) -> GateResult:
    """Judge `model` against `limits`, which are the fields of `Limits`, such as `max_slowdown=5`.

    `baseline` is a model, or a .json file stored by `bench`. A failed gate is a result, not an exception.
    """
    options = {"host": host, "seconds": seconds, "batch_sizes": [batch_size], "fps": fps}
    settings = validated(Settings, options, "gate")
    wanted = validated(Limits, limits, "gate")
    _check_request(wanted, baseline, data)
    path = model_file(model)
    other_path = None if baseline is None else Path(baseline) if _stored(baseline) else model_file(baseline)
    check_outputs([json, junit, markdown], [path, other_path, data])
    with connect(load_target(target), host) as device:
        setup = settings.on(device)
        other: Path | BenchEntry | None = other_path
        if other_path and _stored(other_path):
            other = stored_baseline(other_path, setup, batch_size)
        checker = LimitChecker(path, other, wanted, device, settings)
        checks = checker.size() + checker.accuracy(data) + checker.sampled()
        result = GateResult(
            verdict=overall(checks),
            model=str(model),
            baseline=None if baseline is None else str(baseline),
            checks=checks,
            setup=setup,
            measurements=checker.measurements,
            accuracy=checker.scores,
            notes=list(dict.fromkeys(device.notes + checker.notes)),
        )
    for file, render in ((json, GateResult.model_dump_json), (junit, ci.junit), (markdown, ci.markdown)):
        if file is not None:
            write_text(Path(file), render(result) + "\n")
    return result


def _stored(baseline: PathLike) -> bool:
    return Path(baseline).suffix.lower() == ".json"


def _check_request(limits: Limits, baseline: PathLike | None, data: PathLike | None) -> None:
    """A gate that checks less than its author thinks would pass for the wrong reason."""
    if not limits.among(list(QUANTITIES)):
        raise InputError(f"A gate needs a limit. Give one or more of {_options(list(QUANTITIES))}.")
    for option, given, keys in (("--baseline", baseline, RELATIVE), ("--data", data, SCORED)):
        if given is None and limits.among(keys):
            raise InputError(f"Give {option}, which {_options(limits.among(keys))} cannot do without.")
    if data is not None and not limits.among(SCORED):
        raise InputError(f"No limit uses --data. Add one of {_options(SCORED)}, or leave it out.")
    if baseline is not None and not limits.among([*RELATIVE, *SCORED]):
        raise InputError(f"No limit uses --baseline. Add one of {_options(RELATIVE)}, or leave it out.")


def _options(keys: Sequence[str]) -> str:
    return ", ".join("--" + key.replace("_", "-") for key in keys)

"""A build's result in a table and a few sentences, for the terminal and the page."""

from edgeprune.records import Report, Stage

_MARKS = {True: "Met", False: "Missed", None: "Not measured"}


def table(report: Report) -> tuple[list[str], list[list[str]]]:
    """The header, and a row for each stage."""
    header = ["Stage", "Precision", report.final.accuracy.metric, "ms", "Memory MB", "File MB", "MMACs"]
    return header, [_row(stage, report.final.accuracy.count) for stage in report.stages]


def verdict(report: Report) -> list[str]:
    before, after = report.baseline, report.final
    accuracy = f"{after.accuracy.metric} goes from {before.accuracy.value:.1f} to {after.accuracy.value:.1f}"
    if after.accuracy.basis == "simulated":
        accuracy += " (simulated)"
    if before.latency and after.latency and (quantized := report.stages[1].latency):
        speed = (
            f"{before.latency.ms / after.latency.ms:.1f}x the speed of the FP32 baseline on {report.target}, "
            f"and {quantized.ms / after.latency.ms:.1f}x that of quantizing alone"
        )
    else:
        speed = f"Nothing was measured on {report.target}. {after.macs / max(before.macs, 1):.0%} of the MACs are left"
    checks = (f"{_MARKS[check.passed]}: {check.detail}" for check in report.checks)
    return [f"{speed}; {accuracy}.", *checks, *_splits(report)]


def _splits(report: Report) -> list[str]:
    lines = [f"The {report.chosen_on} split chose this model."] if report.chosen_on else []
    if test := report.test:
        simulated = ", simulated" if test.final.basis == "simulated" else ""
        lines.append(
            f"On {test.final.count:,} test samples, which chose nothing, the drop is {test.drop}{simulated}."
        )
    return lines


def cost_title(timed: bool) -> str:
    return "Median latency, ms" if timed else "Multiply-accumulates, millions"


def _row(stage: Stage, samples: int) -> list[str]:
    latency, accuracy = stage.latency, stage.accuracy
    return [
        stage.name,
        stage.precision.upper(),
        f"{accuracy.value:.1f}"
        + (" sim." if accuracy.basis == "simulated" else "")
        + (f" (n={accuracy.count})" if accuracy.count != samples else ""),
        "-" if latency is None else f"{latency.ms:.3g}" + (" est." if latency.basis == "estimated" else ""),
        "-" if stage.memory_bytes is None else f"{stage.memory_bytes / 1e6:.1f}",
        f"{stage.size_bytes / 1e6:.2f}",
        f"{stage.macs / 1e6:,.1f}",
    ]

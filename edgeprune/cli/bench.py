"""`edgeprune bench`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

if TYPE_CHECKING:
    from edgeprune.harness.results import BenchEntry

LAYERS_SHOWN = 15

Host = Annotated[str | None, Option(help="Measure on this board over ssh, as NAME or USER@NAME.")]
Data = Annotated[str | None, Option(help="Score accuracy on this data's val split.")]
Fps = Annotated[float | None, Option(help="Pace the runs at this camera rate, not back to back.")]
Json = Annotated[Path | None, Option(help="Write the result, with its raw samples, to this file.")]


def command(
    model: Annotated[list[Path], Argument(help="ONNX files, engines or build folders.")],
    target: Annotated[list[str], Option(help="A target's name or TOML file. Repeat for several.")],
    host: Host = None,
    data: Data = None,
    seconds: Annotated[float, Option(help="Time for each model, target and batch size.")] = 5,
    batch_size: Annotated[
        list[int] | None, Option(help="Repeat for several.", show_default="1", metavar="N")
    ] = None,
    fps: Fps = None,
    profile: Annotated[bool, Option("--profile", help="Also time each layer.")] = False,
    json: Json = None,
) -> None:
    """Measure latency, throughput, memory and accuracy."""
    from edgeprune.cli.tables import print_lines, print_table
    from edgeprune.harness import bench
    from edgeprune.harness.wording import device_line, figures

    result = bench(
        model,
        target,
        host=host,
        data=data,
        seconds=seconds,
        batch_sizes=batch_size or [1],
        fps=fps,
        profile=profile,
        json=json,
    )
    pace = f", {fps:g} frames/s" if fps else ""
    for entry in result.entries:
        print_lines([f"{entry.model} on {entry.setup.target}, batch {entry.measurement.batch_size}{pace}"])
        print_table((), figures(entry).items())
        if entry.layers:
            _print_layers(entry)
    devices = {entry.setup.target: device_line(entry.setup) for entry in result.entries}
    print_lines(["Brackets hold 95% intervals.", *devices.values(), *result.notes])


def _print_layers(entry: "BenchEntry") -> None:
    from edgeprune.cli.tables import print_table
    from edgeprune.harness.wording import number

    total = sum(layer.ms for layer in entry.layers) or 1
    slowest = sorted(entry.layers, key=lambda layer: -layer.ms)[:LAYERS_SHOWN]
    print_table(
        (f"Slowest {len(slowest)} of {len(entry.layers)} layers", "Op", "Precision", "ms", "Share"),
        [(one.name, one.op, one.precision, number(one.ms), f"{one.ms / total:.0%}") for one in slowest],
    )

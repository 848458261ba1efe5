"""`edgeprune doctor`"""

from typing import Annotated

import typer

from edgeprune.errors import DeviceError


def command(
    host: Annotated[
        str | None, typer.Option(help="A board to examine over ssh, as user@name or name.")
    ] = None,
    target: Annotated[
        str | None,
        typer.Option(help="A target's name or TOML file. By default, the one that suits the hardware."),
    ] = None,
) -> None:
    """Say what a device has, what it lacks, and the command that fixes it."""
    from edgeprune.device import doctor

    diagnosis = doctor(target, host)
    width = max(map(len, diagnosis.found))
    for key, value in diagnosis.found.items():
        print(f"{key.replace('_', ' '):{width}}  {value}")
    for heading, entries in (("Missing", diagnosis.lacks), ("Advice", diagnosis.advice)):
        for entry in entries:
            print(f"\n{heading}: {entry.problem}\n  {entry.fix}")
    print(f"\n{'Not ready' if diagnosis.lacks else 'Ready'} for --target {diagnosis.target.name}.")
    if diagnosis.lacks:
        raise typer.Exit(DeviceError.exit_code)

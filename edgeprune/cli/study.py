"""`edgeprune study`"""

from inspect import signature
from typing import Annotated, Any

from typer import Argument

from edgeprune.cli import build
from edgeprune.cli.options import option

_ONLY_FOR_BUILDS = ("max_drop", "speedup", "latency_ms", "resize", "previews", "distributed")


def command(
    kind: Annotated[str, Argument(help="order, ratios, scope, criteria or lottery.")],
    ratio: Annotated[str | None, option("FRACTIONS", "Of the channels to remove, as 0.25,0.5.")] = None,
    sparsity: Annotated[
        str | None, option("FRACTIONS", "Of the weights to zero, in place of --ratio.")
    ] = None,
    seeds: Annotated[int | None, option("N", "How many times to repeat, from --seed up.", "3")] = None,
    samples: Annotated[int | None, option("N", "Score on this many samples of val.", "all")] = None,
    margin: Annotated[float | None, option("POINTS", "A difference within this is a tie.", "0.5")] = None,
    rewind: Annotated[
        float | None, option("FRACTION", "How far into training a ticket goes back to.", "0")
    ] = None,
    epochs: Annotated[float | None, option("N", "Train each arm this long.", "0; lottery 10")] = None,
    time_budget: Annotated[str | None, option("TIME", "Or give each arm of each seed this long.")] = None,
    out: Annotated[str | None, option("DIR", "Where the results go.", "edgeprune-study-KIND")] = None,
    **shared: Any,
) -> None:
    """Compare ways to compress a model, over several seeds and with paired intervals."""
    options = dict(locals())
    from edgeprune import progress
    from edgeprune.cli.tables import print_lines, print_table
    from edgeprune.studies import wording
    from edgeprune.studies.verb import study

    with progress.showing():
        found = study(**options.pop("shared"), **options)
    print_lines(found.notes)
    for table in wording.tables(found):
        print_table(*table)
    print_lines([wording.method(found), *found.findings, f"The results are in {found.folder}."])


# Typer reads the signature, where `shared` stands for the options of `build` that are not redefined above.
_own = dict(signature(command).parameters)
_all = {"kind": _own["kind"], **signature(build.command).parameters, **_own}
command.__signature__ = signature(command).replace(  # type: ignore[attr-defined]
    parameters=[value for name, value in _all.items() if name not in ("shared", *_ONLY_FOR_BUILDS)]
)

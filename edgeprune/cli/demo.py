"""`edgeprune demo`"""

from typing import Annotated

from edgeprune.cli.build import finish
from edgeprune.cli.options import option


def command(
    out: Annotated[str, option("DIR", "Where the results go.", True)] = "edgeprune-demo",
    target: Annotated[str, option("NAME", "One of `edgeprune targets`.", True)] = "cpu",
) -> None:
    """Train, prune and quantize a small model on handwritten digits. Needs no GPU and no download."""
    from edgeprune import progress
    from edgeprune.pipeline.demonstration import demo

    with progress.showing():
        report = demo(out, target)
    finish(report)

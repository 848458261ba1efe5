"""`edgeprune cache`"""

from typing import Annotated

from typer import Option


def command(clear: Annotated[bool, Option("--clear", help="Delete it.")] = False) -> None:
    """Show what is kept between runs: the stages of builds, and engines built on this machine."""
    from edgeprune import cache

    if clear:
        cache.clear()
    for folder, size in cache.sizes().items():
        print(f"{size / 1e6:9.1f} MB  {folder}")

"""This process's part in a run that torchrun started. torch is imported only if there is a team."""

import os
from collections.abc import Callable
from typing import TypeVar

from edgeprune.data import Dataset
from edgeprune.recipe import Job

Result = TypeVar("Result")


def in_team(distributed: bool) -> bool:
    return distributed and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def helps(distributed: bool) -> bool:
    """Whether another process leads. This one then writes nothing, gives no verdict and touches no device."""
    return in_team(distributed) and os.environ["RANK"] != "0"


def run(job: Job, dataset: Dataset, lead: Callable[[], Result] | None) -> Result:
    """Every process gets what `lead` returns in the first."""
    if lead and not in_team(job.distributed):
        return lead()
    from edgeprune.training import distributed

    with distributed.joined(dataset):
        if lead is None:
            return distributed.serve()
        distributed.dismiss(result := lead())
        return result

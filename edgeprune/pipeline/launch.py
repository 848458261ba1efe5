"""This process's part in a run that torchrun started. torch is imported only if there are other processes."""

import os
from collections.abc import Callable

from edgeprune.data import Dataset
from edgeprune.recipe import Job


def under_torchrun(distributed: bool) -> bool:
    return distributed and "RANK" in os.environ and int(os.environ.get("WORLD_SIZE", 1)) > 1


def helps(distributed: bool) -> bool:
    """Whether another process leads. This one then writes nothing, gives no verdict and touches no device."""
    return under_torchrun(distributed) and os.environ["RANK"] != "0"


def run[Result](job: Job, dataset: Dataset, lead: Callable[[], Result] | None) -> Result:
    """Every process gets what `lead` returns in the first."""
    if lead and not under_torchrun(job.distributed):
        return lead()
    from edgeprune.training import distributed

    with distributed.joined(dataset):
        if lead is None:
            return distributed.serve()
        distributed.dismiss(result := lead())
        return result

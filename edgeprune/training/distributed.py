"""Work shared among the processes that torchrun starts.

The first process runs the whole build, so that one clock makes every choice. The others wait for it to name
a function, and then all of them call that at once. In a lone process, each function here is the plain thing.
"""

import io
import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch import distributed as dist

from edgeprune.data import Dataset, Split
from edgeprune.errors import DeviceError
from edgeprune.network import Network
from edgeprune.network.store import described, rebuilt
from edgeprune.training.hardware import best_device, sample_batches

JOINING = timedelta(minutes=10)
WAITING = timedelta(days=1)  # The first process may be building an engine.

_groups: list[Any] = []  # The process group, while there is one.
_common: list[Any] = []  # What every process has its own copy of. It is sent as its place in this list.


@dataclass(frozen=True)
class Shared:
    """A split's inputs, of which each process gets its own batches."""

    split: Split
    batch_size: int

    def __iter__(self) -> Iterator[Any]:
        rows = np.arange(len(self.split))
        return sample_batches(self.split.subset(rows[rank() % len(rows) :: size()]), self.batch_size)


def size() -> int:
    return dist.get_world_size() if _groups else 1


def rank() -> int:
    return dist.get_rank() if _groups else 0


@contextmanager
def joined(dataset: Dataset) -> Iterator[None]:
    ours = not dist.is_initialized()
    if torch.cuda.is_available():
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    try:
        if ours:
            dist.init_process_group("gloo", timeout=JOINING)
        # This fails in good time if another process never calls.
        meeting = dist.new_group(timeout=JOINING, backend="gloo")
        _groups.append(dist.new_group(timeout=WAITING, backend=_backend(meeting)))
    except RuntimeError as error:
        raise DeviceError(
            f"The other processes did not join ({str(error).partition(chr(10))[0]}). "
            "Make the same call in each of them, or give --no-distributed."
        ) from error
    splits = filter(None, (dataset.train, dataset.val, dataset.unlabelled))
    parts = [part for split in splits for part in (split.source, split.relabel)]
    _common.extend([*parts, dataset.metric, dataset.loss])
    try:
        if first(len(dataset.train)) != len(dataset.train):
            raise DeviceError("The processes have different data. Give each of them the whole data set.")
        yield
    finally:
        _groups.clear()
        _common.clear()
        if ours:
            dist.destroy_process_group()


def serve() -> Any:
    """What the other processes do. Gives the result that the first ends with."""
    while True:
        try:
            function, arguments = first((None, None))
        except RuntimeError as error:
            raise DeviceError("The first process has stopped. Its own message says why.") from error
        if function is None:
            return arguments
        function(*arguments)


def dismiss(result: Any) -> None:
    first((None, result))


def together[Result](function: Callable[..., Result], *arguments: Any, **own: Any) -> Result:
    """Call `function` in every process. Only this one gets the keywords."""
    first((function, arguments))
    return function(*arguments, **own)


def replicated[Result](make: Callable[..., Result], *arguments: Any) -> Result:
    """Every process makes its own, and later uses that wherever the first one's is an argument."""
    return together(_made, make, arguments)


def first(value: Any) -> Any:
    """The first process's value."""
    if not _groups:
        return value
    box = [io.BytesIO()]
    if not rank():
        _Pickler(box[0]).dump(value)
    dist.broadcast_object_list(box, 0, _groups[0], torch.device("cpu"))
    return _Unpickler(io.BytesIO(box[0].getvalue())).load() if rank() else value


def total(value: Any) -> Any:
    """The sum over the processes, of a number or a tensor. A tensor is changed in place."""
    if not _groups:
        return value
    tensor = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.float64)
    dist.all_reduce(tensor, group=_groups[0])
    return tensor if tensor is value else tensor.tolist()


def parallel(module: nn.Module) -> nn.Module:
    return nn.parallel.DistributedDataParallel(module, process_group=_groups[0], find_unused_parameters=True)


def _backend(group: Any) -> str:
    """Choose NCCL only where each process has a GPU of its own, since it refuses two processes on one."""
    own = None
    if torch.cuda.is_available():
        own = str(torch.cuda.get_device_properties(torch.cuda.current_device()).uuid)
    gpus: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(gpus, own, group)
    apart = all(gpus) and len(set(gpus)) == len(gpus)
    return "cpu:gloo,cuda:nccl" if apart and dist.is_nccl_available() else "gloo"


def _made[Result](make: Callable[..., Result], arguments: tuple) -> Result:
    made = make(*arguments)
    _common.extend([made] if _groups else [])
    return made


def _on_own_device(tensor: Tensor) -> Tensor:
    return tensor.to(best_device())


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> int | None:
        return next((n for n, one in enumerate(_common) if one is value and one is not None), None)

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Network):
            return rebuilt, (described(value), dict(value.state_dict()))
        if isinstance(value, Tensor) and value.is_cuda:
            return _on_own_device, (value.cpu(),)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, place: int) -> Any:
        return _common[place]

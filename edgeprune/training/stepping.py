"""A training step. A GPU replays it as a CUDA graph, since launching small kernels takes longer than running them."""

import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from typing import NamedTuple

import torch
from torch import Tensor

from edgeprune import progress
from edgeprune.data.wording import first_line
from edgeprune.training.hardware import best_device, fast_dtype
from edgeprune.training.optimizer import Soap

MAX_QUEUED_STEPS = 4  # These keep a GPU busy. With many more, the clock would be read long before their work.


class Example(NamedTuple):
    """All that changes from one step to the next. It is on the training device."""

    inputs: Sequence[Tensor]
    labels: Sequence[Tensor] = ()  # There is at most one.
    targets: Sequence[Tensor] = ()  # The teacher's, where they were remembered.


class Stepper:
    def __init__(self, loss: Callable[[Example], Tensor], optimizer: Soap, replayable: bool) -> None:
        """A loss is `replayable` if it runs the same kernels for any example of one shape."""
        device = best_device()
        self._loss, self._optimizer = loss, optimizer
        self._scaler = torch.amp.GradScaler(device.type, enabled=fast_dtype(device) == torch.float16)
        self._rate = optimizer.param_groups[0]["lr"] = torch.zeros((), device=device)
        self._replayable = replayable and device.type == "cuda"
        self._held: Example | None = None  # The memory that the graphs read.
        self._graphs: dict[bool, torch.cuda.CUDAGraph] = {}  # By whether the optimizer observes in that step.
        self._queued = deque[torch.cuda.Event]()

    def step(self, example: Example, rate: float) -> None:
        self._rate.fill_(rate)
        if not self._replayable or not self._optimizer.steps:
            self._run(example)
        elif self._held is None:
            with _waits() as waits:
                self._run(example)
            self._replayable = not waits  # A graph cannot hold a step that waits for the device.
            self._held = Example(*([part.clone() for part in parts] for parts in example))
        elif graph := self._graphs.get(self._optimizer.observes) or self._captured(self._held):
            self._replay(graph, self._held, example)
        else:
            self._run(example)
        self._optimizer.follow()

    def _replay(self, graph: torch.cuda.CUDAGraph, held: Example, example: Example) -> None:
        for place, part in zip(chain(*held), chain(*example), strict=True):
            place.copy_(part)
        graph.replay()
        self._optimizer.steps += 1
        self._queued.append(torch.cuda.current_stream().record_event(torch.cuda.Event(blocking=True)))
        if len(self._queued) > MAX_QUEUED_STEPS:
            self._queued.popleft().synchronize()

    def _captured(self, held: Example) -> torch.cuda.CUDAGraph | None:
        """Record a step without taking it. The graphs share their memory, as neither reads what the other leaves."""
        graph, steps, observes = torch.cuda.CUDAGraph(), self._optimizer.steps, self._optimizer.observes
        pool = next((other.pool() for other in self._graphs.values()), None)
        try:
            # A capture that fails leaves its own stream as the current one, so the outer block puts ours back.
            with (
                torch.cuda.stream(torch.cuda.current_stream()),
                torch.cuda.graph(graph, pool, capture_error_mode="thread_local"),
            ):
                self._run(held)
            self._graphs[observes] = graph
        except RuntimeError as error:  # A kernel that cannot be captured, or too little memory.
            progress.say(f"Training goes on without CUDA graphs: {first_line(error)}")
            self._replayable, self._graphs = False, {}
            self._optimizer.zero_grad()
        self._optimizer.steps = steps
        return self._graphs.get(observes)

    def _run(self, example: Example) -> None:
        self._scaler.scale(self._loss(example)).backward()
        self._scaler.step(self._optimizer)
        self._scaler.update()
        self._optimizer.zero_grad()


@contextmanager
def _waits() -> Iterator[list[str]]:
    """Give a list that ends up holding torch's warning for each call that waited for the GPU."""
    found, mode = list[str](), torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    found += [text for one in caught if "called a synchronizing" in (text := str(one.message))]

"""A model that answers each batch once, however often it is scored or others are scored against it."""

import hashlib

from edgeprune.data import Arrays, Run

MAX_BYTES = 1 << 29


class Remembered:
    def __init__(self, run: Run, answers: dict[tuple, Arrays] | None = None, room: int = MAX_BYTES) -> None:
        """`answers` may outlive `run`. Up to `room` bytes are added to it."""
        self._run, self._answers, self._room = run, {} if answers is None else answers, room

    def __call__(self, inputs: Arrays) -> Arrays:
        key = tuple(hashlib.sha256(array.ravel("K").data).digest() for array in inputs)
        outputs = self._answers.get(key) or self._run(inputs)
        if key not in self._answers and self._room > 0:
            self._answers[key] = outputs
            self._room -= sum(output.nbytes for output in outputs)
        return outputs

"""A reference model that answers each batch once, however many models are scored against it."""

import hashlib

from edgeprune.data import Arrays, Run

MAX_BYTES = 1 << 29


class Remembered:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._answers: dict[tuple, Arrays] = {}
        self._bytes = 0

    def __call__(self, inputs: Arrays) -> Arrays:
        key = tuple(hashlib.sha256(array.ravel("K").data).digest() for array in inputs)
        outputs = self._answers.get(key) or self._run(inputs)
        if key not in self._answers and self._bytes < MAX_BYTES:
            self._answers[key] = outputs
            self._bytes += sum(output.nbytes for output in outputs)
        return outputs

"""How much the outputs suffer: from a whole quantized model, and from each tensor's rounding alone."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir

from edgeprune.agent.parity import Change, offsets_of
from edgeprune.clock import Deadline
from edgeprune.graph import Arrays, Runner
from edgeprune.graph.edit import add, dims, pack, redirect, unpack
from edgeprune.graph.layout import batch_first
from edgeprune.graph.parity import aligned, ranked_lengths
from edgeprune.quantize.calibration import Batches
from edgeprune.quantize.parameters import QuantParams
from edgeprune.quantize.watching import pieces, watch

REFERENCE_SAMPLES, _FEWEST_SAMPLES = 64, 8
_LARGEST_BYTES = 128 << 20


class FloatReference:
    """The float model's answers on the first few samples, against which other forms are scored."""

    def __init__(self, model: onnx.ModelProto, batches: Batches, deadline: Deadline):
        runner, held = Runner(model), 0
        self._step = runner.batch_size or 1
        self.samples: list[Arrays] = []
        self._answers: list[Arrays] = []
        for sample in pieces(batches(), self._step):
            self.samples.append(sample)
            self._answers.append([array.copy() for array in runner(sample)])  # So the runner's memory can go.
            held += sum(array.nbytes for array in (*sample, *self._answers[-1]))
            count, spent = len(self.samples) * self._step, held > _LARGEST_BYTES or deadline.passed()
            if count >= REFERENCE_SAMPLES or (spent and count >= _FEWEST_SAMPLES):
                break
        self._offsets, self._ranked = offsets_of(self._answers), ranked_lengths(model)

    def error(self, model: onnx.ModelProto) -> float:
        return self.change(map(Runner(model), self.samples))

    def outputs(self, run: Callable[[Arrays], Arrays]) -> list[Arrays]:
        return [run(sample) for sample in self.samples]

    def damage[Key: Hashable](
        self,
        prepared: onnx.ModelProto,
        trials: Mapping[Key, tuple[str, QuantParams]],
        samples: int,
        deadline: Deadline,
    ) -> dict[Key, float]:
        """For each trial, the error with only that tensor rounded to that params. Empty if time is up."""
        ranks, injected = _with_noise_inputs(prepared, {name for name, _ in trials.values()})
        if not ranks:
            return {}
        runner, compared, errors = Runner(injected), 0, dict[Key, float]()
        silence = {name: np.zeros([1] * rank, np.float32) for name, rank in ranks.items()}
        changes = {key: Change(self._offsets) for key in trials if trials[key][0] in ranks}
        filled = [list(map(runner.fill, one)) for one in self.samples[: math.ceil(samples / self._step)]]
        for sample, answers, tensors in zip(
            filled, self._answers, watch(prepared, ranks, filled), strict=False
        ):
            for name, values in tensors:
                for key in (key for key in changes if trials[key][0] == name):
                    if deadline.passed():
                        return errors
                    noise = {**silence, name: trials[key][1].round(values) - values}
                    outputs = batch_first(runner.run([*sample, *noise.values()]), runner.axes, self._step)
                    outputs = [new[: len(old)] for old, new in zip(answers, outputs, strict=True)]
                    changes[key].add(answers, aligned(answers, outputs, self._ranked))
                    compared += sum(array.nbytes for array in outputs)
            errors = {key: change.error() for key, change in changes.items()}
            if deadline.passed() or compared > _LARGEST_BYTES:  # Large outputs tell enough in few samples.
                break
        return errors

    def change(self, results: Iterable[Arrays], start: list[Arrays] | None = None) -> float:
        """The error of the outputs for `samples`, from the float model's or from `start`."""
        change = Change(self._offsets)
        for before, after in zip(start or self._answers, results, strict=True):
            change.add(before, aligned(before, after, self._ranked))
        return change.error()


def _with_noise_inputs(prepared: onnx.ModelProto, names: set[str]) -> tuple[dict[str, int], onnx.ModelProto]:
    """A model that adds a further input to each named tensor, so that one session serves every trial."""
    model, ranks = unpack(prepared), {}
    for name, value in ir.convenience.create_value_mapping(model.graph).items():
        if name in names and dims(value) and (readers := value.consumers()):
            ranks[name] = len(dims(value))
            noise = ir.val(f"{name}/noise", ir.DataType.FLOAT, [None] * ranks[name])
            model.graph.inputs.append(noise)
            noisy = add(readers[0], "Add", value, noise)
            noisy.type, noisy.shape = value.type, value.shape
            for reader in readers:
                redirect(reader, value, noisy)
    return ranks, pack(model)

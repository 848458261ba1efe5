"""Quantization-aware training. It runs the ONNX graph itself, so the rounding is just where the export has it."""

from collections.abc import Sequence

import onnx
import torch
from torch import Tensor, nn

from edgeprune import progress
from edgeprune.data import Split, Task
from edgeprune.graph import Runner, layers, to_torch
from edgeprune.graph.edit import operand, pack, set_input, unpack
from edgeprune.quantize import QatGraphs
from edgeprune.training import hardware
from edgeprune.training.augmentation import AugmentationPolicy
from edgeprune.training.distillation import output_match
from edgeprune.training.hardware import sample_batches
from edgeprune.training.loop import Length, descend
from edgeprune.training.objective import TrainingConfig
from edgeprune.training.onnx_module import OnnxModule, fault
from edgeprune.training.stepping import Example

RATE = 0.001
BATCH_SIZE = 8


def train_quantized(
    graphs: QatGraphs, split: Split, task: Task, length: Length, seed: int
) -> tuple[onnx.ModelProto | None, list[int]]:
    """Return the float model with weights that suit quantization, or None if torch cannot run it; and the steps."""
    if reason := fault(graphs.prepared, split.batch([0]).inputs):
        progress.say(f"There is no quantization-aware training for this model: {reason}.")
        return None, []
    objective = _Objective(graphs, split, task)
    steps = descend(
        objective,
        TrainingConfig(task, split, AugmentationPolicy(), BATCH_SIZE, distill_weight=1, alone=True),
        length,
        RATE,
        seed,
    )
    model = unpack(graphs.prepared)
    for layer in model.graph:
        for index, name in objective.trained.get(str(layer.name), {}).items():
            set_input(layer, index, objective.tensors[name].detach().cpu().numpy())
    return pack(model), steps


class _Objective(nn.Module):
    def __init__(self, graphs: QatGraphs, split: Split, task: Task) -> None:
        super().__init__()
        self.runner = Runner(graphs.prepared)
        self.student, self.teacher = (
            OnnxModule(one, self.runner) for one in (graphs.rounded, graphs.prepared)
        )
        self.tensors, self.levels = dict(self.student.tensors), dict[str, tuple[int, int]]()
        self.trained: dict[str, dict[int, str]] = {}  # For each layer, its weight and bias by their places.
        for layer in filter(layers.is_layer, self.student.graph):
            if levels := graphs.levels.get(str(layer.name)):
                self.levels[str(operand(layer, 1).name)] = layers.output_axis(layer), levels
                stored = ((n, str(value.name)) for n, value in enumerate(layer.inputs) if value is not None)
                self.trained[str(layer.name)] = {n: name for n, name in stored if name in self.tensors}
        names = dict.fromkeys(name for places in self.trained.values() for name in places.values())
        self.weights = nn.ParameterList(self.tensors[name] for name in names)
        self.tensors.update(zip(names, self.weights, strict=True))
        examples = self._answers(next(sample_batches(split.sample(4 * BATCH_SIZE, 0), 4 * BATCH_SIZE)))
        self.match = output_match(task if task.boxes else Task("unlabelled"), examples, 1)

    def forward(self, example: Example) -> Tensor:
        return self.match.loss(self.outputs(example.inputs), self._answers(example.inputs))

    def outputs(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        tensors = dict(self.tensors)
        for name, (axis, levels) in self.levels.items():
            others = [other for other in range(tensors[name].ndim) if other != axis]
            scale = tensors[name].detach().abs().amax(others, True).clamp(min=1e-12) / levels
            tensors[name] = to_torch.rounded(tensors[name], scale)
        return self.student(inputs, tensors)

    def _answers(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """On a CPU, ONNX Runtime is the quicker."""
        if hardware.is_accelerated():
            return self.teacher(inputs)
        return list(map(torch.from_numpy, self.runner([part.numpy() for part in inputs])))

"""Adam in the eigenbasis of each weight's gradients (SOAP; Vyas et al., 2024), with relative steps.

A few minutes allow a few thousand steps, and this gets far more from each than Adam does. The learning rate
is a fraction of each filter's own size, so one rate serves weights of any scale, BatchNorm folded in or not.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from edgeprune.training.hardware import fast_dtype

# For outputs, kernel positions and inputs. A longer axis keeps its own basis: turning it costs more than it saves.
MAX_ROTATED = (256, 1024, 1024)
OBSERVE_EVERY, REBASE_EVERY = 4, 48


class Soap(torch.optim.Optimizer):
    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._weights = [_Weight(parameter) for parameter in self.param_groups[0]["params"]]
        # Adam moves stand-ins that start each step at zero, so that they end it holding the update.
        self._adam = torch.optim.Adam(
            [weight.update for weight in self._weights], 1, (0.9, 0.99), 1e-14, fused=True
        )
        self._steps = 0

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        early = self._steps < 12
        observe = early or self._steps % OBSERVE_EVERY == 0
        rebase = self._steps % (4 if early else REBASE_EVERY) == 0
        live = [weight for weight in self._weights if weight.parameter.grad is not None]
        for weight in live:
            gradient = weight.gradient()
            if observe:
                weight.observe(gradient)
            if rebase:
                weight.rebase(self._adam.state[weight.update])
            weight.update.zero_().grad = _rotated(gradient, weight.bases).float()
        self._adam.step()
        for weight in live:
            weight.apply(self.param_groups[0]["lr"])
        self._steps += 1


class _Weight:
    """A parameter seen as [outputs, kernel positions, inputs]."""

    def __init__(self, parameter: Tensor) -> None:
        self.parameter = parameter
        values = self._as_cube(parameter.detach())
        self.update = torch.zeros(values.shape, device=values.device)
        is_matrix = values.shape[0] > 1 and values.shape[2] > 1
        self.axes = [
            axis for axis, size in enumerate(values.shape) if is_matrix and 1 < size <= MAX_ROTATED[axis]
        ]
        self.dtype = (
            torch.bfloat16 if self.axes and fast_dtype(values.device) == torch.bfloat16 else torch.float32
        )
        self.moments: dict[int, Tensor] = {}
        self.bases: dict[int, Tensor] = {}
        sizes = values.square().mean((1, 2), keepdim=True).sqrt()
        if len(values) == 1 or not sizes.any():  # Biases, norm scales and weights that start at zero.
            self.scale = sizes / 2 + 0.025
        else:
            self.scale = sizes + sizes.mean() / 10

    @staticmethod
    def _as_cube(tensor: Tensor) -> Tensor:
        if tensor.ndim < 2:
            return tensor.reshape(1, 1, -1)
        return tensor.movedim(1, -1).reshape(len(tensor), -1, tensor.shape[1])

    def gradient(self) -> Tensor:
        assert self.parameter.grad is not None
        return (self._as_cube(self.parameter.grad) * self.scale).to(self.dtype).contiguous()

    def observe(self, gradient: Tensor) -> None:
        for axis in self.axes:
            rows = gradient.movedim(axis, 0).flatten(1)
            self.moments[axis] = (rows @ rows.T).float() + 0.9 * self.moments.get(axis, 0)

    def rebase(self, state: dict[str, Tensor]) -> None:
        """Follow the gradients' eigenvectors, carrying Adam's averages into the new basis."""
        bases = {}
        for axis, moment in self.moments.items():
            ridge = 1e-6 * torch.eye(len(moment), device=moment.device)
            bases[axis] = torch.linalg.eigh((moment / moment.trace()).nan_to_num(0, 0, 0) + ridge)[1].to(
                self.dtype
            )
        if state and self.bases:
            turns = {axis: self.bases[axis].T @ basis for axis, basis in bases.items()}
            squares = {axis: turn.square() for axis, turn in turns.items()}
            for key, matrices in (("exp_avg", turns), ("exp_avg_sq", squares)):
                state[key].copy_(_rotated(state[key].to(self.dtype), matrices))
        self.bases = bases

    def apply(self, rate: float) -> None:
        back = {axis: basis.T for axis, basis in self.bases.items()}
        change = _rotated(self.update.to(self.dtype), back) * (self.scale * rate)
        target = self.parameter.movedim(1, -1) if self.parameter.ndim > 1 else self.parameter
        target += change.view(target.shape)
        self.update.grad = None


def _rotated(cube: Tensor, bases: dict[int, Tensor]) -> Tensor:
    if 2 in bases:
        cube = cube @ bases[2]
    if 1 in bases:
        cube = bases[1].T @ cube
    if 0 in bases:
        cube = (bases[0].T @ cube.flatten(1)).view(cube.shape)
    return cube

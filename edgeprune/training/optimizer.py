"""Adam in the eigenbasis of each weight's gradients (SOAP; Vyas et al., 2024), with relative steps.

A few minutes allow a few thousand steps, and this gets far more from each than Adam does. The learning rate
is a fraction of each filter's own size, so one rate serves weights of any scale, BatchNorm folded in or not.
Weights of one shape are stacked, and so are all the vectors, so that a GPU gets few and large calls.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from edgeprune.training.hardware import fast_dtype

# For outputs, kernel positions and inputs. A longer axis keeps its own basis: turning it costs more than it saves.
MAX_ROTATED = (256, 1024, 1024)
OBSERVE_EVERY, EARLY_STEPS = 4, 12  # The early steps are all observed.
REBASE_EVERY = 4, 128  # The gap doubles from the one to the other, as the gradients settle.


class Soap(torch.optim.Optimizer):
    """A step whose gradients are not finite changes no weight."""

    # With this, GradScaler hands over its scale as `grad_scale`, and does not wait for the device to check it.
    _step_supports_amp_scaling = True

    def __init__(self, parameters: Iterable[Tensor]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        alike = defaultdict(list)
        for weight in self.param_groups[0]["params"]:
            alike[weight.shape if weight.ndim > 1 else None].append(weight)
        self._stacks = [_Stack(weights) for weights in alike.values()]
        # Adam moves stand-ins that start each step at zero, so that they end it holding the update.
        self._updates = [stack.update for stack in self._stacks]
        self._adam = torch.optim.Adam(self._updates, 1, (0.9, 0.99), 1e-14, fused=True)
        self.steps = 0

    @property
    def observes(self) -> bool:
        """Whether the next step adds its gradients to the moments that the bases come from."""
        return self.steps < EARLY_STEPS or self.steps % OBSERVE_EVERY == 0

    @torch.no_grad()
    def follow(self) -> None:
        """Move the bases if that is due. It comes after each step, and apart from it, so that steps are all alike."""
        last = self.steps - 1
        period = min(max(2 ** last.bit_length() // 2, REBASE_EVERY[0]), REBASE_EVERY[1])
        for stack in self._stacks if last > 0 and last % period == 0 else ():
            stack.rebase(self._adam.state[stack.update])

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        gradients = [weight.grad for weight in self.param_groups[0]["params"] if weight.grad is not None]
        finite = torch.nn.utils.get_total_norm(gradients).isfinite()
        gain = finite / getattr(self, "grad_scale", 1)
        for stack in self._stacks:
            gradient = stack.gradient(gain)
            if self.observes:
                stack.observe(gradient)
            if not self.steps:  # This alone waits for the device.
                stack.rebase({})
            stack.update.zero_().grad = _rotated(gradient, stack.bases).float()
        self._adam.param_groups[0]["capturable"] = finite.is_cuda and torch.cuda.is_current_stream_capturing()
        self._adam.step()
        rate = self.param_groups[0]["lr"] * finite
        for stack in self._stacks:
            stack.apply(rate)
        self.steps += 1


class _Stack:
    """Parameters seen as one tensor of [parameters, outputs, kernel positions, inputs]. Vectors are joined end to end."""

    def __init__(self, weights: list[Tensor]) -> None:
        self.weights, first = weights, weights[0]
        scales = [_scale(_as_cube(weight.detach())) for weight in weights]
        if first.ndim > 1:
            self.shape, self.scale = (len(weights), *_as_cube(first).shape), torch.stack(scales)
        else:
            self.scale = torch.cat(
                [one.expand(1, 1, w.numel()) for one, w in zip(scales, weights, strict=True)], 2
            )
            self.shape = (1, *self.scale.shape)
        self.update = torch.zeros(self.shape, device=first.device)
        is_matrix = self.shape[1] > 1 and self.shape[3] > 1
        self.axes = [
            axis for axis, most in enumerate(MAX_ROTATED, 1) if is_matrix and 1 < self.shape[axis] <= most
        ]
        narrow = self.axes and fast_dtype(first.device) == torch.bfloat16
        self.dtype = torch.bfloat16 if narrow else torch.float32
        # Both are changed in place, since a CUDA graph holds their addresses.
        squares = {axis: (self.shape[0], self.shape[axis], self.shape[axis]) for axis in self.axes}
        self.moments = {axis: self.update.new_zeros(shape) for axis, shape in squares.items()}
        self.bases = {axis: moment.to(self.dtype, copy=True) for axis, moment in self.moments.items()}

    def gradient(self, gain: Tensor) -> Tensor:
        found = (torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in self.weights)
        parts = [_as_cube(one).flatten() for one in found]
        joined = (torch.cat(parts) if len(parts) > 1 else parts[0]).view(self.shape)
        return (joined * (self.scale * gain)).to(self.dtype).nan_to_num_(0, 0, 0)

    def observe(self, gradient: Tensor) -> None:
        for axis in self.axes:
            rows = gradient.movedim(axis, 1).flatten(2)
            self.moments[axis].mul_(0.9).add_(rows @ rows.mT)

    def rebase(self, state: dict[str, Tensor]) -> None:
        """Follow the gradients' eigenvectors, carrying Adam's averages into the new basis.

        With no averages yet there is no basis to follow, and the eigenvectors are found exactly.
        """
        bases = {
            axis: _eigenvectors(moment, self.bases[axis].float() if state else None).to(self.dtype)
            for axis, moment in self.moments.items()
        }
        if state:
            turns = {axis: self.bases[axis].mT @ basis for axis, basis in bases.items()}
            squares = {axis: turn.square() for axis, turn in turns.items()}
            for key, matrices in (("exp_avg", turns), ("exp_avg_sq", squares)):
                state[key].copy_(_rotated(state[key].to(self.dtype), matrices))
        for axis, basis in bases.items():
            self.bases[axis].copy_(basis)

    def apply(self, rate: Tensor) -> None:
        back = {axis: basis.mT for axis, basis in self.bases.items()}
        changes = (_rotated(self.update.to(self.dtype), back) * (self.scale * rate)).flatten()
        targets = [weight.movedim(1, -1) if weight.ndim > 1 else weight for weight in self.weights]
        parts = changes.split([target.numel() for target in targets])
        torch._foreach_add_(targets, [part.view(one.shape) for part, one in zip(parts, targets, strict=True)])
        self.update.grad = None


def _as_cube(tensor: Tensor) -> Tensor:
    if tensor.ndim < 2:
        return tensor.reshape(1, 1, -1)
    return tensor.movedim(1, -1).reshape(len(tensor), -1, tensor.shape[1])


def _scale(cube: Tensor) -> Tensor:
    """Return the size of each filter's steps. Biases, norm scales and weights that start at zero get a floor."""
    sizes = cube.square().mean((1, 2), keepdim=True).sqrt()
    return sizes / 2 + 0.025 if len(cube) == 1 or not sizes.any() else sizes + sizes.mean() / 10


def _eigenvectors(moments: Tensor, near: Tensor | None) -> Tensor:
    """Return them exactly, or by one step of orthogonal iteration from vectors that are `near` them."""
    traces = moments.diagonal(dim1=1, dim2=2).sum(1)[:, None, None]
    moments = (moments / traces).nan_to_num(0, 0, 0) + 1e-6 * torch.eye(
        moments.shape[1], device=moments.device
    )
    if near is None:
        return torch.linalg.eigh(moments)[1]
    moved = moments @ near
    order = (near * moved).sum(1, keepdim=True).argsort(dim=2, descending=True)
    return torch.linalg.qr(moved.gather(2, order.expand_as(moved)))[0]


def _rotated(stack: Tensor, bases: dict[int, Tensor]) -> Tensor:
    if 3 in bases:
        stack = (stack.flatten(1, 2) @ bases[3]).view(stack.shape)
    if 2 in bases:
        stack = bases[2].mT[:, None] @ stack
    if 1 in bases:
        stack = (bases[1].mT @ stack.flatten(2)).view(stack.shape)
    return stack

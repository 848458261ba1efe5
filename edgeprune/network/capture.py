"""Turns an nn.Module into a Network, through torch.export, and checks that the two agree."""

import copy
import logging
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind

from edgeprune.errors import InputError
from edgeprune.network import canonical
from edgeprune.network.core import Network, annotate, assemble, flatten

# Tracing at a prime batch size marks every size that follows the batch: it is a multiple of this number.
# That is several times quicker than symbolic shapes, and no guard in the model's code can defeat it.
MARKER_BATCH = 317


def capture(module: nn.Module, example: tuple[Tensor, ...]) -> Network:
    """The module's evaluation behaviour as a graph that takes any batch size. The module is not changed."""
    module = _Plain(copy.deepcopy(module)).cpu().float()
    for part in module.modules():
        part.training = False  # An exported module refuses eval().
    example = tuple(tensor[:1].cpu() for tensor in example)
    faults = []
    for batch in (MARKER_BATCH, 1):
        try:
            net = _trace(module, example, batch)
            _check_agreement(module, net, example)
            return net
        except Exception as error:  # Tracing runs the user's code, which can raise anything.
            faults.append(error)
    cause = str(faults[0]).strip().partition("\n")[0]
    raise InputError(
        f"The model cannot be captured by torch.export: {cause}\nIts forward must not branch on tensor "
        "values or mix the samples of a batch. Keep such steps, like NMS, outside the model."
    ) from faults[0]


class _Plain(nn.Module):
    """Gives outputs as plain tuples, lists and dicts, which can be saved without their classes."""

    def __init__(self, inner: nn.Module) -> None:
        super().__init__()
        self.inner = inner

    def forward(self, *inputs: Tensor) -> Any:
        return _plain(self.inner(*inputs))


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        items = [_plain(item) for item in value]
        return items if isinstance(value, list) else tuple(items)
    return value


def _trace(module: nn.Module, example: tuple[Tensor, ...], batch: int) -> Network:
    # The blanks are never read or written, so they take no real memory.
    blanks = tuple(torch.empty(batch, *tensor.shape[1:], dtype=tensor.dtype) for tensor in example)
    level = logging.root.manager.disable
    logging.disable(logging.ERROR)  # A first attempt that fails would print torch's internal tracebacks.
    try:
        with warnings.catch_warnings(), torch.no_grad():
            warnings.simplefilter("ignore")
            program = torch.export.export(module, blanks, strict=False)
            if canonical.needs_functionalizing(program.graph):
                program = program.run_decompositions({})
    finally:
        logging.disable(level)
    net = _unlift(program)
    canonical.canonicalize(net, batch)
    return annotate(net)


def _unlift(program: ExportedProgram) -> Network:
    """Copy the graph, reading parameters by their own names where the program takes them as inputs."""
    graph, tensors, trainable = fx.Graph(), {}, set()
    copies: dict[fx.Node, Any] = {}
    names: dict[int, str] = {}  # Tied weights keep one name.
    specs = iter(program.graph_signature.input_specs)
    values = {**program.state_dict, **program.constants}
    for node in program.graph.nodes:
        if node.op == "output":
            kinds = [spec.kind for spec in program.graph_signature.output_specs]
            leaves = fx.map_arg(node.args[0], copies.__getitem__)
            wanted = [
                leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == OutputKind.USER_OUTPUT
            ]
            graph.output(program.call_spec.out_spec.unflatten(wanted))
            continue
        if node.op == "get_attr":
            raise ValueError(f"it holds control flow ({node.target})")
        spec = next(specs) if node.op == "placeholder" else None
        if spec is None or spec.kind == InputKind.USER_INPUT:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        else:
            target = str(spec.target)
            name = names.setdefault(id(values[target]), target.removeprefix("inner."))
            tensors[name] = values[target].detach().clone()
            if spec.kind == InputKind.PARAMETER and tensors[name].is_floating_point():
                trainable.add(name)
            copies[node] = graph.create_node("get_attr", name)
        value = node.meta.get("val")
        copies[node].type = None
        copies[node].meta = (
            {"shape": tuple(map(int, value.shape)), "dtype": value.dtype} if isinstance(value, Tensor) else {}
        )
    return assemble(graph, tensors, trainable)


def _check_agreement(module: nn.Module, net: Network, example: tuple[Tensor, ...]) -> None:
    """A batch of two through the network must equal each sample through the module."""
    generator = torch.Generator().manual_seed(MARKER_BATCH)
    other = tuple(torch.randn(x.shape, generator=generator) if x.is_floating_point() else x for x in example)
    with torch.no_grad():
        together = flatten(net(*map(torch.cat, zip(example, other, strict=True))))
        apart = [flatten(module(*(x.clone() for x in sample))) for sample in (example, other)]
    for got, first, second in zip(together, *apart, strict=True):
        want = torch.stack([first, second]).flatten().double().nan_to_num()
        if got.numel() != want.numel() or len(got) % 2:
            raise ValueError("an output does not have the batch as its first axis")
        if (got.flatten().nan_to_num() - want).norm() > 1e-2 * want.norm() + 1e-6:
            raise ValueError("the captured graph gives other outputs than the model")

"""Builds the model that a Spec names, with what is known of the input that it expects."""

import contextlib
import copy
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import onnx
import torch
from torch import nn

from edgeprune import network
from edgeprune.data import Preprocess
from edgeprune.data.opening import Shape
from edgeprune.data.preprocess import read_preprocess
from edgeprune.data.wording import first_line
from edgeprune.errors import EdgepruneError, InputError, suggestion
from edgeprune.models import checkpoints, onnx_files, zoo
from edgeprune.models.exported import load_exported
from edgeprune.models.spec import Spec
from edgeprune.network.core import inputs_of, shape_of


@dataclass(frozen=True)
class Loaded:
    model: nn.Module | onnx.ModelProto  # ours to change
    inputs: list[str]
    shapes: list[Shape] | None = None  # where the model's form fixes them
    settings: dict[str, Any] = field(default_factory=dict)  # its own picture preprocessing
    known: Preprocess = field(default_factory=Preprocess)
    weights: str = ""  # the prefix in the checkpoint
    notes: tuple[str, ...] = ()


def load(spec: Spec, size: tuple[int, int] | None, training: bool) -> list[Loaded]:
    """The model; twice, averaged weights first, if the checkpoint also has raw ones."""
    if spec.weights is None:
        return [_build(spec, size, training)]
    path = spec.weights.path
    tensors = checkpoints.read_tensors(path, spec.allow_pickle)
    auxiliary = spec.kind == "torchvision" and any("aux_classifier" in name for name in tensors)
    build = partial(_build, spec, size, training, **({"aux_loss": True} if auxiliary else {}))
    loaded, versions = build(), []
    assert isinstance(loaded.model, nn.Module)
    for prefix, state in checkpoints.weight_sets(loaded.model, tensors, spec.weights).items():
        module = copy.deepcopy(loaded.model)
        widths = {len(state[name]) for name in checkpoints.misfits(module, state)}
        if spec.kind in ("timm", "torchvision") and len(widths) == 1:  # fine-tuned on other classes
            module = cast(nn.Module, build(num_classes=widths.pop()).model)
        checkpoints.load_state(module, state, path)
        note = f"Loaded all {len(state)} tensors from {path}" + (f", under '{prefix}'." if prefix else ".")
        versions.append(replace(loaded, model=module, weights=prefix, notes=(*loaded.notes, note)))
    return versions


def _build(spec: Spec, size: tuple[int, int] | None, training: bool, **options: Any) -> Loaded:
    match spec.kind:
        case "module":
            with _blaming("The module cannot be copied"):
                return _from_module(copy.deepcopy(spec.source))
        case "factory":
            return _from_module(_call_factory(*spec.source))
        case "timm" | "torchvision":
            return _from_zoo(spec, size, training, options)
        case "pt2":
            module, shapes = load_exported(spec.source, spec.allow_pickle)
            return Loaded(module, list(shapes), list(shapes.values()))
        case "folder":
            net = network.load(spec.source)
            return _finished(net, {node.name: shape_of(node) for node in inputs_of(net)}, spec.source.parent)
        case "onnx":
            return _finished(*onnx_files.read(spec.source), spec.source.parent)


def _finished(model: nn.Module | onnx.ModelProto, shapes: dict[str, Shape], folder: Path) -> Loaded:
    known = read_preprocess(folder) or Preprocess()
    return Loaded(
        model, list(shapes), list(shapes.values()), known.image.model_dump() if known.image else {}, known
    )


def _from_module(module: nn.Module) -> Loaded:
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = module.get_submodule("_orig_mod" if "_orig_mod" in module._modules else "module")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be captured. Pass the nn.Module that it was made from.")
    arguments = inspect.signature(module.forward).parameters.values()
    required = [a.name for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]
    return Loaded(module, required or ["x"], settings=zoo.timm_settings(module))


def _from_zoo(spec: Spec, size: tuple[int, int] | None, training: bool, options: dict[str, Any]) -> Loaded:
    name, pretrained = spec.source, spec.weights is None
    scratch = pretrained and training and spec.kind == "timm" and not zoo.has_timm_weights(name)
    build: Callable[..., nn.Module] = (
        partial(zoo.timm_model, size=size) if spec.kind == "timm" else zoo.torchvision_model
    )
    with _blaming(
        f"{spec.kind}:{name} cannot be loaded", "With no network, give a local checkpoint as --weights."
    ):
        loaded = _from_module(build(name, pretrained and not scratch, **options))
    if scratch:  # With no weights, no size is its own.
        settings = {key: value for key, value in loaded.settings.items() if key != "size"}
        return replace(
            loaded, settings=settings, notes=(f"timm has no weights for {name}: it starts untrained.",)
        )
    return loaded if spec.kind == "timm" else replace(loaded, settings=zoo.torchvision_settings(name))


def _call_factory(where: str, name: str) -> nn.Module:
    file = Path(where).expanduser().resolve() if where.endswith(".py") else None
    # As when Python runs a script, the file can import its neighbours; a pickle may need them later, too.
    if (folder := str(file.parent if file else Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)
    with _blaming(f"Importing {where} failed"):
        source = _import_file(file) if file else importlib.import_module(where)
    try:
        factory = attrgetter(name)(source)
    except AttributeError as error:
        raise InputError(
            f"{where} has no '{name}'.{suggestion(name, dir(source)) or ' Check --model.'}"
        ) from error
    with _blaming(f"{where}:{name}() failed", "It must take no arguments and return an nn.Module."):
        module = copy.deepcopy(factory if isinstance(factory, nn.Module) else factory())
    if not isinstance(module, nn.Module):
        raise InputError(f"{where}:{name}() returned a {type(module).__name__}. It must return an nn.Module.")
    return module


def _import_file(file: Path) -> ModuleType:
    # Not under the file's own name, which is often "model" or "models" and could hide another module.
    spec = importlib.util.spec_from_file_location(f"_edgeprune_factory_{file.stem}", file)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@contextlib.contextmanager
def _blaming(what: str, step: str = "Mend that, then run again.") -> Iterator[None]:
    """The block runs other people's code, which can raise anything, or exit."""
    try:
        yield
    except EdgepruneError:
        raise
    except (Exception, SystemExit) as error:
        raise InputError(f"{what} ({first_line(error)}). {step}") from error

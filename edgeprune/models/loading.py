"""Builds the model that a Spec names, with what is known of the input that it expects."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any, cast

import onnx
import torch
from huggingface_hub import constants as hub
from torch import nn

from edgeprune import network
from edgeprune.data import Preprocess
from edgeprune.data.choosing import Shape
from edgeprune.data.classes import kept_classes
from edgeprune.data.detectors import YOLO_PIXELS
from edgeprune.data.preprocess import read_preprocess
from edgeprune.errors import InputError
from edgeprune.models import checkpoints, detectors, hugging_face, onnx_files, zoo
from edgeprune.models.exported import load_exported
from edgeprune.models.functions import blaming, home_of, member, source_of
from edgeprune.models.neighbours import importing_from
from edgeprune.models.spec import Named, Spec
from edgeprune.network.core import inputs_of, shape_of
from edgeprune.onnx_file import check_size


@dataclass(frozen=True)
class Loaded:
    model: nn.Module | onnx.ModelProto  # ours to change
    inputs: list[str]
    shapes: list[Shape] | None = None  # where the model's form fixes them
    settings: dict[str, Any] = field(default_factory=dict)  # its own image preprocessing
    known: Preprocess = field(default_factory=Preprocess)
    weights: str = ""  # the prefix in the checkpoint
    notes: tuple[str, ...] = ()
    trusted: bool = (
        False  # Whether `settings` are known of these very weights, and not only of the architecture.
    )


@contextmanager
def loading(spec: Spec, size: tuple[int, int] | None, training: bool) -> Iterator[list[Loaded]]:
    """Yield the model; twice, averaged weights first, if the checkpoint also has raw ones.

    The user's own modules can be imported until the block ends, so the model is to be captured inside it.
    """
    # The hub's HTTP client overflows on a timeout of over 24 days, which is how a user's setting can say "never".
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 24 * 3600)
    with ExitStack() as stack:
        if spec.allow_pickle:
            stack.enter_context(importing_from(Path.cwd()))
        if spec.kind == "factory":
            stack.enter_context(importing_from(home_of(spec.source)))
        script = source_of(spec.source) if spec.kind == "factory" else None
        yield [_adapted(loaded, size) for loaded in _versions(spec, script, size, training)]


def _adapted(loaded: Loaded, size: tuple[int, int] | None) -> Loaded:
    if found := detectors.adapt(loaded.model, size, loaded.known.classes):
        notes = (*loaded.notes, *found.notes)
        return Loaded(
            found.module, ["x"], None, found.settings, found.known, loaded.weights, notes, trusted=True
        )
    return loaded


def _with_classes(loaded: Loaded, holder: Any) -> Loaded:
    classes = kept_classes(holder) or loaded.known.classes
    return replace(loaded, known=loaded.known.model_copy(update={"classes": classes}))


def _versions(
    spec: Spec, script: ModuleType | None, size: tuple[int, int] | None, training: bool
) -> list[Loaded]:
    if spec.weights is None and spec.kind == "pickle":
        saved = checkpoints.read(spec.source, allow_pickle=True)
        return [
            replace(
                _with_classes(_from_module(_copy_of(module)), saved),
                weights=key,
                notes=(f"Took '{key}' from {spec.source}.",) * bool(key),
            )
            for key, module in checkpoints.modules_in(saved, spec.source).items()
        ]
    if spec.weights is None:
        return [_build(spec, script, size, training)]
    path = spec.weights.path
    saved = checkpoints.read(path, spec.allow_pickle, script)
    tensors = checkpoints.tensors_in(saved)
    auxiliary = spec.kind == "torchvision" and any("aux_classifier" in name for name in tensors)
    build = partial(_build, spec, script, size, training, **({"aux_loss": True} if auxiliary else {}))
    loaded, versions = build(), []
    assert isinstance(loaded.model, nn.Module)
    tensors = network.plain_weights(tensors, loaded.model.state_dict())
    for prefix, state in checkpoints.weight_sets(loaded.model, tensors, spec.weights).items():
        module = network.plain_copy(loaded.model)
        # A detector's last layers have a row for each class of each anchor.
        own, classes = module.state_dict(), len(loaded.known.classes) * (spec.kind == "torchvision")
        widths = {
            len(state[n]) // (len(own[n]) // classes if classes else 1)
            for n in checkpoints.misfits(module, state)
            if len(own[n]) >= classes
        }
        if spec.kind in ("timm", "torchvision") and len(widths) == 1:  # fine-tuned on other classes
            module = cast(nn.Module, build(num_classes=widths.pop()).model)
        checkpoints.load_state(module, state, path)
        note = f"Loaded all {len(state)} tensors from {path}" + (f", under '{prefix}'." if prefix else ".")
        version = replace(loaded, model=module, weights=prefix, notes=(*loaded.notes, note))
        versions.append(_with_classes(version, saved))
    return versions


def _build(
    spec: Spec, script: ModuleType | None, size: tuple[int, int] | None, training: bool, **options: Any
) -> Loaded:
    match spec.kind:
        case "module":
            with blaming("The module cannot be copied"):
                return _from_module(_copy_of(spec.source))
        case "factory":
            assert script
            return _from_module(_call_factory(member(script, spec.source), spec.source))
        case "pickle":
            modules = checkpoints.modules_in(checkpoints.read(spec.source, allow_pickle=True), spec.source)
            return _from_module(_copy_of(next(iter(modules.values()))))
        case "timm" | "torchvision":
            return _from_zoo(spec, size, training, options)
        case "hf":
            own = spec.weights is None
            module, settings, known = hugging_face.load(spec.source, own and not spec.structure_only)
            return replace(_from_module(module), settings=settings, known=known, trusted=own)
        case "pt2":
            module, shapes = load_exported(spec.source, spec.allow_pickle)
            return Loaded(module, list(shapes), list(shapes.values()))
        case "folder":
            net = network.load(spec.source)
            return _finished(net, {node.name: shape_of(node) for node in inputs_of(net)}, spec.source.parent)
        case "onnx":
            model, sides = onnx_files.read(spec.source)
            loaded = _finished(model, sides, spec.source.parent)
            stated = None if loaded.known.image else onnx_files.stated_detector(model)
            return replace(loaded, settings=YOLO_PIXELS, known=stated, trusted=True) if stated else loaded


def _finished(model: nn.Module | onnx.ModelProto, shapes: dict[str, Shape], folder: Path) -> Loaded:
    known = read_preprocess(folder) or Preprocess()
    settings = known.image.model_dump() if known.image else {}
    return Loaded(model, list(shapes), list(shapes.values()), settings, known, trusted=bool(settings))


def _copy_of(module: nn.Module) -> nn.Module:
    _check_size(module)
    return network.plain_copy(detectors.unwrapped(module))


def _check_size(module: nn.Module) -> None:
    check_size("In float32, the model", sum(4 * weight.numel() for weight in module.parameters()))


def _from_module(module: nn.Module) -> Loaded:
    _check_size(module)
    while isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel) or hasattr(
        module, "_orig_mod"
    ):
        module = module.get_submodule("_orig_mod" if hasattr(module, "_orig_mod") else "module")
    if isinstance(module, torch.jit.ScriptModule):
        raise InputError("A TorchScript module cannot be captured. Pass the nn.Module that it was made from.")
    arguments = inspect.signature(module.forward).parameters.values()
    required = [a.name for a in arguments if a.default is a.empty and a.kind <= a.POSITIONAL_OR_KEYWORD]
    return _with_classes(Loaded(module, required or ["x"], settings=zoo.timm_settings(module)), module)


def _from_zoo(spec: Spec, size: tuple[int, int] | None, training: bool, options: dict[str, Any]) -> Loaded:
    name, pretrained = spec.source, spec.weights is None and not spec.structure_only
    scratch = pretrained and training and spec.kind == "timm" and not zoo.has_timm_weights(name)
    build: Callable[..., nn.Module] = (
        partial(zoo.timm_model, size=size) if spec.kind == "timm" else zoo.torchvision_model
    )
    with blaming(
        f"{spec.kind}:{name} cannot be loaded", "With no network, give a local checkpoint as --weights."
    ):
        loaded = _from_module(build(name, pretrained and not scratch, **options))
    if scratch:  # With no weights, no size is its own.
        settings = {key: value for key, value in loaded.settings.items() if key != "size"}
        return replace(
            loaded, settings=settings, notes=(f"timm has no weights for {name}: it starts untrained.",)
        )
    loaded = replace(loaded, trusted=pretrained)
    if spec.kind == "timm":
        return loaded
    return replace(
        loaded, settings=zoo.torchvision_settings(name), known=Preprocess(classes=zoo.detected_classes(name))
    )


def _call_factory(factory: Any, named: Named) -> nn.Module:
    title = f"{named.where}:{named.name}()"
    with blaming(f"{title} failed", "It must take no arguments and return an nn.Module."):
        module = factory if isinstance(factory, nn.Module) else factory()
        if not isinstance(module, nn.Module):
            raise InputError(f"{title} returned a {type(module).__name__}. It must return an nn.Module.")
        return _copy_of(module)

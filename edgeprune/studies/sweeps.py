"""The studies that change one option of a build: the ratio, the scope or the importance."""

from typing import get_args

import onnx

from edgeprune.clock import Deadline
from edgeprune.deploy.candidate import Exported
from edgeprune.errors import InputError
from edgeprune.prune.importance import norm_scales
from edgeprune.recipe import Recipe, Scope
from edgeprune.studies.lab import Lab
from edgeprune.studies.results import DENSE, PRUNE_FIRST, QUANTIZED, UNRECOVERED
from edgeprune.training.loop import Length


def ratios(lab: Lab) -> None:
    _sweep(lab, {PRUNE_FIRST: lab.recipe.scope})


def scope(lab: Lab) -> None:
    _sweep(lab, {name: name for name in get_args(Scope)})


def criteria(lab: Lab) -> None:
    names = list(get_args(Recipe.model_fields["importance"].annotation))
    try:
        norm_scales(lab.dense)
    except InputError:
        names.remove("bn")
        lab.notes.append("The model has no BatchNorm, so bn is left out.")
    lab.record(DENSE, 0, lab.plain)
    for level in lab.levels:
        with lab.attempting(level):
            for name in names:
                slimming = lab.recipe.bn_sparsity_epochs * (name == "bn")
                net, unrepaired = lab.prune(
                    lab.dense, level, "fp32", importance=name, bn_sparsity_epochs=slimming
                )
                assert unrepaired
                lab.record(name + UNRECOVERED, level, lab.export(unrepaired.net))
                lab.record(name, level, lab.export(net))


def _sweep(lab: Lab, scopes: dict[str, str]) -> None:
    lab.record(DENSE, 0, lab.plain)
    precision = _deploy(lab, QUANTIZED, 0, lab.plain)
    for level in lab.levels:
        with lab.attempting(level):
            for name, chosen in scopes.items():
                _deploy(
                    lab, name, level, lab.export(lab.prune(lab.dense, level, precision, scope=chosen).net)
                )


def _deploy(lab: Lab, name: str, level: float, plain: onnx.ModelProto) -> str:
    """Quantize as a build does. Returns the precision that was chosen."""
    exported, timed = Exported(plain, {}, []), lab.device.can_run
    compressed = lab.deployer.quantize(
        exported, lab.recipe.precision, Deadline(), Length(0), timed
    ).compressed
    lab.record(name, level, plain, compressed.model, compressed.precision)
    return compressed.precision

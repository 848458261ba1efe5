"""What a study is asked: its own options, and the recipe that all of its arms share."""

from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from edgeprune.errors import InputError, suggestion
from edgeprune.files import validated
from edgeprune.recipe import Keys, Numbers, Recipe, load_recipe

BUILD_GOALS = ("speedup", "latency_ms", "max_drop")


class Kind(NamedTuple):
    levels: tuple[float, ...]  # The default ratios or sparsities.
    refuses: tuple[str, ...]  # Options that it varies itself, or has no use for.


_CHANNEL_OPTIONS = ("ratio", "cap", "importance", "bn_sparsity_epochs", "rounds", "repair")
KINDS = {
    "order": Kind((0.25,), ("rewind", "precision", "keep_float")),
    "ratios": Kind((0.1, 0.3, 0.5, 0.7, 0.9), ("rewind",)),
    "scope": Kind((0.25, 0.5, 0.75), ("rewind", "scope")),
    "criteria": Kind((0.25,), ("rewind", "precision", "keep_float", "importance", "sparsity")),
    "lottery": Kind(
        (0.5, 0.8, 0.9, 0.95), ("precision", "keep_float", "distill_weight", "temperature", *_CHANNEL_OPTIONS)
    ),
}

Levels = Annotated[Numbers, Field(min_length=1, max_length=50)]


class Design(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    kind: str
    ratio: Levels | None = None
    sparsity: Levels | None = None
    seeds: int = Field(3, ge=1, le=100)
    samples: int | None = Field(None, ge=2)
    margin: float = Field(0.5, gt=0, le=100)
    rewind: float = Field(0, ge=0, lt=1)

    @property
    def varies(self) -> Literal["ratio", "sparsity"]:
        return "sparsity" if self.sparsity or self.kind == "lottery" else "ratio"

    @property
    def levels(self) -> list[float]:
        return sorted(set(self.ratio or self.sparsity or KINDS[self.kind].levels))


def load_study(kind: str, keys: Keys, options: dict[str, Any]) -> tuple[Design, Recipe]:
    """A recipe file's goal, sparsity and `out` are its build's, so a study sets its own."""
    if kind not in KINDS:
        raise InputError(f"There is no study '{kind}'.{suggestion(kind, KINDS)} They are {', '.join(KINDS)}.")
    options = {key: value for key, value in options.items() if value is not None}
    for key in (*BUILD_GOALS, "resize", "previews", "distributed", "plan", *KINDS[kind].refuses):
        if key in options:
            raise InputError(f"The {kind} study does not take --{key.replace('_', '-')}. Leave it out.")
    own = {key: options.pop(key) for key in Design.model_fields if key in options}
    design = validated(Design, {"kind": kind, **own}, "Options")
    if design.ratio and design.sparsity:
        raise InputError("A study varies --ratio or --sparsity. Give only one.")
    if not 0 < design.levels[0] <= design.levels[-1] < 1:
        raise InputError(f"Give --{design.varies} fractions above 0 and below 1, such as 0.25,0.5.")
    # With importance "bn" the recipe accepts bn_sparsity_epochs, which that arm of the criteria then uses.
    fixed = {"ratio": 0, "sparsity": 0} | ({"importance": "bn"} if kind == "criteria" else {})
    recipe = load_recipe(keys, {"out": Path(f"edgeprune-study-{kind}")} | options | fixed)
    if kind == "order" and design.varies == "ratio" and recipe.scope == "global":
        raise InputError("Global scope would give the two orders different widths. Use --scope local.")
    if kind == "lottery" and recipe.epochs == 0:
        raise InputError("The lottery study trains from scratch. Give --epochs above 0.")
    unused = {"ratio", "sparsity", "resize", *BUILD_GOALS, *KINDS[kind].refuses} & set(Recipe.model_fields)
    return design, recipe.model_copy(update={key: Recipe.model_fields[key].default for key in unused})

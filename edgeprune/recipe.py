"""What to build: the options of `build`, which are also the keys of edgeprune.toml."""

import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationInfo,
    field_validator,
    model_validator,
)

from edgeprune.errors import InputError
from edgeprune.files import read_toml, validated
from edgeprune.plan import read_plan

FILE_NAME = "edgeprune.toml"
MAX_SIDE = 8192
GOALS = ("ratio", "speedup", "latency_ms")
DEFAULT_MAX_DROP, DEFAULT_CHECK = 1.0, 10.0  # As the goal, and beside another goal.
SOURCES = ("model", "data", "metric", "loss", "preprocess")  # From Python these may be objects.
PLACES = ("out", "plan", "previews", "distributed")  # These have no bearing on the model.

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600}
_DURATION = r"(\d+(?:\.\d+)?)\s*(?:(s)(?:ec(?:ond)?s?)?|(m)(?:in(?:ute)?s?)?|(h)(?:(?:ou)?rs?)?)\s*"


def _duration(value: Any) -> Any:
    if not isinstance(value, str) or value.strip().isdecimal():
        return value
    if not re.fullmatch(f"(?:{_DURATION})+", text := value.strip().lower()):
        raise ValueError("give a time such as 90s, 10m or 2h")
    return sum(float(amount) * _SECONDS["".join(unit)] for amount, *unit in re.findall(_DURATION, text))


def _size(value: Any) -> Any:
    sides = re.split(r"\s*[x\u00d7,]\s*", value.strip().lower()) if isinstance(value, str) else value
    sides = list(sides) if isinstance(sides, list | tuple) else [sides]
    if len(sides) > 2 or not all(str(side).isdecimal() and 0 < int(side) <= MAX_SIDE for side in sides):
        raise ValueError(f"give a size such as 160, or height by width such as 360x480, up to {MAX_SIDE}")
    return sides * (2 // len(sides))


def _numbers(value: Any) -> Any:
    if isinstance(value, str):
        return re.findall(r"[^\s,\[\]()]+", value)
    return value if isinstance(value, list | tuple) else [value]


def _names(value: Any) -> Any:
    return [os.fspath(value)] if isinstance(value, str | os.PathLike) else value


def _caps(value: Any) -> Any:
    if isinstance(value, dict):
        return value
    if not all("=" in str(item) for item in _names(value)):
        raise ValueError("give PATTERN=RATIO, such as 'layer1.*=0.25'")
    return dict(item.rsplit("=", 1) for item in _names(value))


def _sparsity(value: Any) -> Any:
    if value != "2:4" and not re.fullmatch(r"0|0?\.\d+", str(value)):
        raise ValueError("give a fraction such as 0.5, or 2:4")
    return value


def _colour(value: Any) -> Any:
    name = str(value).strip().upper()
    return "grey" if name in ("GREY", "GRAY") else name


def _text(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


Duration = Annotated[float, BeforeValidator(_duration), Field(gt=0)]
Size = Annotated[tuple[int, int], BeforeValidator(_size)]
Numbers = Annotated[tuple[float, ...], BeforeValidator(_numbers)]
Names = Annotated[tuple[str, ...], BeforeValidator(_names)]
Text = Annotated[str, BeforeValidator(_text)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Precision = Literal["auto", "int8", "fp16", "fp32"]
BatchSize = Annotated[int, Field(ge=1, le=4096)]
Scope = Literal["local", "global"]


class Preprocessing(BaseModel):
    """What the user states of how images are prepared."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    mean: Numbers | None = None
    std: Numbers | None = None
    resize_mode: Literal["crop", "stretch", "letterbox"] | None = None
    crop_fraction: float | None = Field(None, gt=0, le=1)
    interpolation: Literal["nearest", "linear", "bilinear", "bicubic", "lanczos"] | None = None
    colour: Annotated[Literal["RGB", "BGR", "RGBA", "grey"], BeforeValidator(_colour)] | None = None

    @field_validator("*", mode="before")
    @classmethod
    def _is_a_value(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation is not bool:
            raise ValueError("give a value, not true or false")
        if isinstance(value, str) and not value.strip():  # As a path it would mean the current folder.
            raise ValueError("give a value, or leave the key out")
        return value

    @property
    def pixels(self) -> dict[str, Any]:
        """Return what was stated, as fields of `Pixels`."""
        stated = self.model_dump(include=set(Preprocessing.model_fields), exclude_none=True)
        return {key.removesuffix("_mode"): value for key, value in stated.items()}


class Source(Preprocessing):
    """A model and its data. From Python they may be a module and a loader."""

    model: Any
    data: Any = None
    weights: Text | None = None
    input_size: Size | None = None
    preprocess: Any = None
    classes: Names = ()
    task: Literal["classification", "retrieval"] | None = None
    ignore_index: int | None = None
    metric: Any = None
    loss: Any = None
    allow_pickle: bool = False
    seed: int = Field(0, ge=0, lt=2**32)


class Inspecting(Source):
    target: Text | None = None
    power_mode: str | None = None
    precision: Precision = "auto"
    batch_size: BatchSize = 1


class Job(Source):
    data: Any
    out: Path
    time_budget: Duration | None = None
    epochs: float | None = Field(None, ge=0)
    distributed: bool = True

    @model_validator(mode="after")
    def _one_length(self) -> "Job":
        if self.time_budget and self.epochs:
            raise ValueError("give time_budget or epochs, not both")
        return self


class Training(Job):
    out: Path = Path("edgeprune-train")
    mirror: bool = False


class Recipe(Job):
    target: Text
    host: str | None = None
    out: Path = Path("edgeprune-build")
    batch_size: BatchSize = 1
    plan: Text | None = None

    ratio: Fraction | None = None
    speedup: float | None = Field(None, ge=1)
    latency_ms: float | None = Field(None, gt=0)
    max_drop: float | None = Field(None, ge=0, le=100)
    allow_missing_classes: bool = False
    allow_gain: bool = False

    precision: Precision = "auto"
    keep_float: Names = ()
    previews: bool = False

    exclude: Names = ()
    cap: Annotated[dict[str, Fraction], BeforeValidator(_caps)] = {}
    resize: bool = True
    importance: Literal["obs", "taylor", "l1", "l2", "bn", "random"] = "obs"
    bn_sparsity_epochs: float = Field(0, ge=0)
    scope: Scope = "local"
    rounds: int = Field(1, ge=1, le=100)
    repair: Literal["refit", "bn", "none"] = "refit"
    distill_weight: float = Field(0.4, ge=0, le=1)
    unlabelled: Text | None = None
    temperature: float = Field(2, gt=0)
    sparsity: Annotated[Literal["2:4"] | float, BeforeValidator(_sparsity)] | None = None

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if len(given := [goal for goal in GOALS if getattr(self, goal) is not None]) > 1:
            raise ValueError(f"give one goal, not {' and '.join(given)}")
        if self.metric and self.max_drop is None and self.seeks_accuracy:
            raise ValueError("with your own metric, give max_drop in its units")
        if self.unlabelled and not self.distill_weight:
            raise ValueError("unlabelled images need distillation, so give a distill_weight above 0")
        if self.bn_sparsity_epochs and self.importance != "bn":
            raise ValueError("bn_sparsity_epochs goes with importance 'bn'")
        if self.searches and (self.importance, self.scope, self.rounds) != ("obs", "local", 1):
            raise ValueError("importance, scope and rounds go with a ratio; the other goals choose their own")
        if self.sparsity is not None and given not in ([], ["ratio"]):
            raise ValueError(f"sparsity goes alone or with a ratio, not with {given[0]}")
        return self

    @property
    def searches(self) -> bool:
        """Whether the widths are for the search to choose. Sparsity alone removes no channels."""
        asked = self.speedup is not None or self.latency_ms is not None
        return asked or (self.ratio is None and self.sparsity is None)

    @property
    def seeks_accuracy(self) -> bool:
        """Whether the goal is the fastest model within `allowed_drop`. With any other goal, that is only checked."""
        return self.searches and self.speedup is None and self.latency_ms is None

    @property
    def prunes(self) -> bool:
        return bool(self.searches or self.ratio or self.sparsity)

    @property
    def allowed_drop(self) -> float | None:
        """The user's own metric has no default, since its units are unknown."""
        if self.max_drop is not None or self.metric:
            return self.max_drop
        return DEFAULT_MAX_DROP if self.seeks_accuracy else DEFAULT_CHECK


# These describe one model, and mean nothing for another.
OF_THE_MODEL = ("weights", "input_size", "preprocess", "classes", "task", *Preprocessing.model_fields)

Keys = str | os.PathLike[str] | dict[str, Any] | None


def load_recipe(keys: Keys, options: dict[str, Any]) -> Recipe:
    """`options` over `keys`: a dict, a file, or by default edgeprune.toml in the current folder if it is there."""
    options = {key: value for key, value in options.items() if value is not None}
    file, saved = _saved(keys, options)
    planned = _planned(path) if isinstance(path := (saved | options).get("plan"), str | os.PathLike) else {}
    saved = {key: value for key, value in (saved | planned).items() if value is not None}
    # One choice replaces the file's rival choice, where the two could not stand together.
    for rivals in (GOALS, ("time_budget", "epochs")):
        if options.keys() & set(rivals):
            saved = {key: value for key, value in saved.items() if key not in rivals}
    values = saved | options
    needed = ("model", "data", "target")
    if missing := [f"--{key}" for key in needed if key not in values]:
        validated(Recipe, dict.fromkeys(needed, "?") | values, str(file) if saved else "Options")
        raise InputError(f"Give {' and '.join(missing)}, as options or as keys of {FILE_NAME}.")
    recipe = validated(Recipe, values, f"{file} and the options" if saved else "Options")
    free = {
        *SOURCES,
        "weights",
        "allow_pickle",
        "target",
        "host",
        "max_drop",
        "time_budget",
        "allow_missing_classes",
        "allow_gain",
    }
    now = recipe.model_dump(mode="json", include=planned.keys() - free)
    if changed := [key for key, value in now.items() if value != planned[key]]:
        option = changed[0].replace("_", "-")
        raise InputError(
            f"The plan was made with another --{option}, and fixes it. Leave out one of the two."
        )
    return recipe


def load_source(keys: Keys, options: dict[str, Any]) -> Inspecting:
    """Return what the options and the recipe say of the model and its target."""
    options = {key: value for key, value in options.items() if value is not None}
    file, saved = _saved(keys, options)
    if "model" not in (
        values := {key: saved[key] for key in saved.keys() & Inspecting.model_fields} | options
    ):
        raise InputError(f"Give --model, as an option or as a key of {FILE_NAME}.")
    return validated(Inspecting, values, f"{file} and the options" if saved else "Options")


def _saved(keys: Keys, options: dict[str, Any]) -> tuple[Path, dict[str, Any]]:
    """Return the recipe's name and keys. A model given outright drops what the recipe says of another."""
    file = Path(FILE_NAME if keys is None else "The recipe" if isinstance(keys, dict) else keys)
    saved = keys if isinstance(keys, dict) else _read(file) if keys or file.exists() else {}
    given, named = options.get("model"), saved.get("model")
    if given is None or given is named:
        return file, saved
    is_path = isinstance(given, str | os.PathLike)
    same = named is None or (is_path and os.path.realpath(given) == os.path.realpath(str(named)))
    dropped = OF_THE_MODEL if not same else () if is_path else ("weights",)
    return file, {key: value for key, value in saved.items() if key not in dropped}


def _planned(path: str | os.PathLike[str]) -> dict[str, Any]:
    """Return the options of the build that wrote a plan, less any objects that it was given from Python."""
    options = read_plan(Path(path).expanduser()).recipe
    objects = [key for key in SOURCES if str(options.get(key)).startswith("<")]
    return {key: value for key, value in options.items() if key not in (*PLACES, *objects)}


def _read(file: Path) -> dict[str, Any]:
    """The file's keys, spelled either way, with its paths taken from the file's own folder."""
    written = read_toml(file)
    values = {key.replace("-", "_"): value for key, value in written.items()}
    if len(values) < len(written):
        raise InputError(f"{file} has one key twice, with a hyphen and with an underscore. Remove one.")
    if isinstance(names := values.get("classes"), str) and os.path.isfile(file.parent / names):
        values["classes"] = str(file.parent / names)
    for key in (*SOURCES, "weights", "unlabelled", "target", "out", "plan"):
        if key in values and not isinstance(values[key], str):
            raise InputError(f"{file}: {key} must be text in quotes, not {values[key]!r}.")
        text = values.get(key, "")
        is_file = (
            text.endswith(".toml") if key == "target" else (file.parent / text.partition(":")[0]).exists()
        )
        if text and (is_file or key == "out"):
            values[key] = str(file.parent / Path(text).expanduser())
    return values

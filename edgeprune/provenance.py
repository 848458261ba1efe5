"""How a result was made: the libraries' versions, the options, and the command that repeats it."""

import platform
import shlex
from importlib.metadata import version
from pathlib import Path
from typing import Any

from edgeprune.recipe import SOURCES, Recipe

PACKAGES = ("edgeprune", "torch", "onnx", "onnxruntime", "onnxsim")


def versions() -> dict[str, str]:
    return {"python": platform.python_version(), **{name: version(name) for name in PACKAGES}}


def settings(recipe: Recipe) -> dict[str, Any]:
    """The recipe as JSON. An object that came from Python is named by its class."""
    sources = {key: getattr(recipe, key) for key in SOURCES}
    named = {
        key: str(value) if isinstance(value, str | Path) else f"<{type(value).__name__}>"
        for key, value in sources.items()
        if value is not None
    }
    return named | recipe.model_dump(mode="json", exclude=set(sources))


def command(recipe: Recipe) -> str:
    words, changed = (
        ["edgeprune", "build"],
        recipe.model_dump(exclude_defaults=True, exclude=set(SOURCES)),
    )
    for key, value in settings(recipe).items():
        option = key.replace("_", "-")
        if key not in (*changed, *SOURCES):
            continue
        if isinstance(value, bool):
            words.append(f"--{option}" if value else f"--no-{option}")
            continue
        items = [f"{name}={cap}" for name, cap in value.items()] if isinstance(value, dict) else value
        if key in ("input_size", "mean", "std"):
            items = ("x" if key == "input_size" else ",").join(map(str, value))
        for item in items if isinstance(items, list) else [items]:
            words += [f"--{option}", f"{item:g}s" if key == "time_budget" else str(item)]
    return shlex.join(words)

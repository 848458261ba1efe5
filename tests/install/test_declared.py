"""Each distribution declares what its code imports, and edgeprune-harness says what it cannot do."""

import subprocess
import sys
from functools import cache
from importlib.metadata import files
from importlib.util import find_spec

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

import edgeprune
from tests.install.harness import FULL, HARNESS, VERBS, harness_modules, imports

DECLARED, HF, IN_THE_HARNESS = (
    {canonicalize_name(Requirement(line).name) for line in lines}
    for lines in (FULL["dependencies"], FULL["optional-dependencies"]["hf"], HARNESS["dependencies"])
)
# The board's own packages, which `doctor` looks for; and one that pydantic pins to its own version.
EXEMPT = {"pycuda", "tensorrt", "cv2", "pydantic_core"}


@cache
def provided(distribution):
    """Its top-level modules."""
    return {path.parts[0].partition(".")[0] for path in files(distribution)}


def undeclared(modules, declared):
    names = {module.partition(".")[0] for module in modules} - {
        "edgeprune",
        *sys.stdlib_module_names,
        *EXEMPT,
    }
    return names.difference(*map(provided, declared))


def lacking_in_the_harness(verb):
    return undeclared(imports().find_upstream_modules(f"edgeprune.cli.{verb}"), IN_THE_HARNESS)


def test_edgeprune_declares_all_that_it_imports():
    assert not undeclared(imports().modules, DECLARED | HF)


@pytest.mark.parametrize("verb", VERBS)
def test_the_harness_declares_all_that_its_verbs_import(verb):
    assert not lacking_in_the_harness(verb)


def test_the_harness_needs_nothing_that_edgeprune_does_not():
    assert IN_THE_HARNESS < DECLARED and "torch" not in IN_THE_HARNESS


def test_the_harness_uses_only_the_syntax_and_standard_library_of_its_oldest_python(tmp_path):
    """Other libraries are hidden from mypy, since their installed releases are for a newer Python."""
    options = f"--python-version {HARNESS['requires-python'].removeprefix('>=')} --no-site-packages"
    options += " --ignore-missing-imports --follow-imports skip --config-file="
    paths = [find_spec(module).origin for module in harness_modules()]
    command = [sys.executable, "-m", "mypy", *options.split(), *paths]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert ended.returncode == 0, ended.stdout + ended.stderr


def test_the_walk_finds_imports_inside_functions():
    assert "torch" in lacking_in_the_harness("build")


def test_a_function_that_needs_torch_names_the_install_that_has_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(edgeprune.InputError, match=r"needs PyTorch.*`pip install \.`"):
        edgeprune.build  # noqa: B018

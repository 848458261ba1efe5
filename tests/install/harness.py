"""What edgeprune-harness declares and imports, and the oldest Python that it runs on."""

import os
import shutil
import subprocess
import tomllib
from functools import cache
from pathlib import Path

import grimp
import pytest

ROOT = Path(__file__).parents[2]
FULL, HARNESS = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT, ROOT / "distributions/harness")
)
VERBS = ["bench", "gate", "package", "doctor", "targets", "cache"]


@cache
def imports():
    """Those inside functions count too, so a path that no test takes cannot hide one."""
    options = {"include_external_packages": True, "exclude_type_checking_imports": True, "cache_dir": None}
    return grimp.build_graph("edgeprune", **options)


def harness_modules():
    """Our modules that its verbs reach, with their packages. The command line loads every verb's arguments."""
    reached = {
        module for verb in VERBS for module in imports().find_upstream_modules(f"edgeprune.cli.{verb}")
    }
    ours = {module for module in reached if module.startswith("edgeprune.")}
    ours |= imports().find_children("edgeprune.cli") | {"edgeprune.install"}
    return sorted(ours | {module.rpartition(".")[0] for module in ours})


def python310_folder():
    """Where its `python3` is. A name on the PATH is not enough: pyenv's shim is there while 3.10 is inactive."""
    if path := os.environ.get("EDGEPRUNE_TEST_PYTHON310") or shutil.which("python3.10"):
        ended = subprocess.run(
            [path, "-c", "import sys; print(sys.base_prefix)"], capture_output=True, text=True
        )
        if ended.returncode == 0:
            return Path(ended.stdout.strip(), "bin")
    pytest.skip("needs Python 3.10; see .ci/system-programs.sh")

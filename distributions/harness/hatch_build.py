"""Takes from the full distribution the metadata that the two share, so that it is written once."""

from pathlib import Path
from typing import Any

import tomli
from hatchling.metadata.plugin.interface import MetadataHookInterface


class Shared(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        path = Path(self.root).parents[1] / "pyproject.toml"
        full = tomli.loads(path.read_text(encoding="utf-8"))["project"]
        metadata.update({key: full[key] for key in ("version", "scripts")})
        metadata["optional-dependencies"] = {
            name: full["optional-dependencies"][name] for name in self.config["extras"]
        }

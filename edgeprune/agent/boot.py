"""Starts the agent from source sent on standard input, so the device needs nothing installed or writable."""

import importlib
import importlib.util
import json
import sys
from types import ModuleType
from typing import Any, Dict

PACKAGE = "edgeprune_agent"


class SourceImporter:
    def __init__(self, sources: Dict[str, str]) -> None:
        self._sources = {PACKAGE + "." + name: source for name, source in sources.items()}
        self._sources[PACKAGE] = sources["__init__"]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in self._sources:
            return None
        return importlib.util.spec_from_loader(name, self, is_package=name == PACKAGE)  # type: ignore[arg-type]

    def create_module(self, spec: Any) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        exec(compile(self._sources[module.__name__], module.__name__, "exec"), vars(module))


if __name__ == "__main__":
    sys.meta_path.insert(0, SourceImporter(json.loads(sys.stdin.buffer.readline())))
    importlib.import_module(PACKAGE + ".server").serve()

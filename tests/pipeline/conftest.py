import pytest

import edgeprune
from edgeprune.pipeline import budget, deployer


@pytest.fixture
def build(trained, stripes_file, tmp_path, monkeypatch):
    monkeypatch.setattr(budget, "MEASURING_SECONDS", 0.1)
    monkeypatch.setattr(deployer, "TIMING_SECONDS", 0.03)
    monkeypatch.setenv("EDGEPRUNE_CACHE", str(tmp_path / "cache"))
    defaults = {"model": trained, "data": stripes_file, "target": "cpu", "ratio": 0.5, "epochs": 0}
    return lambda **options: edgeprune.build({}, **{**defaults, "out": tmp_path / "out", **options})

import pytest

from tests.device.rigs import save_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EDGEPRUNE_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model.onnx")

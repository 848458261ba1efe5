from tests.graph.conftest import seeded

__all__ = ["seeded"]

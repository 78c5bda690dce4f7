from tests.metrics.conftest import _fresh, metrics, name, store

__all__ = ["_fresh", "metrics", "name", "store"]

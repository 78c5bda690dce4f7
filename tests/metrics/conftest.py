import itertools

import pytest

import seawall.prometheus
from seawall._util.registry import Registry
from seawall.durable import Store

_numbers = itertools.count()


@pytest.fixture(autouse=True)
def _fresh(seawall_reset, monkeypatch):
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    # What other tests have left alive in this process must not show on this test's page.
    for registry in ("_calls.dependency._all", "_calls.pool_usage._measured", "_server.admission._all"):
        monkeypatch.setattr(f"seawall.{registry}", Registry())


@pytest.fixture
def name():
    return f"billing-{next(_numbers)}"


@pytest.fixture
def metrics():
    metrics = seawall.prometheus.instrument()
    yield metrics
    metrics.stop()


@pytest.fixture
def store(tmp_path):
    store = Store(f"sqlite:///{tmp_path}/shop.db", source="shop")
    yield store
    store.close()

import asyncio
import gc
import os

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from seawall._util.events import reset_log_quota
from tests.support.time_travel import TimeTravel

# Once a test has used gRPC, its fork handlers would run in each server that a later test starts, and can abort it.
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

# Where CI itself runs in a cluster, every server that a test stops would drain first.
os.environ.pop("KUBERNETES_SERVICE_HOST", None)

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def quick_failures(request):
    """Tests of failing servers do not sit out the wait for recovery, unless they are marked `waits`."""
    if not request.node.get_closest_marker("waits"):
        request.getfixturevalue("seawall_no_waiting")


@pytest.fixture(autouse=True)
def whole_log_quota():
    """The lines that earlier tests logged must not keep this test's lines out of the log."""
    reset_log_quota()


@pytest.fixture(autouse=True, scope="module")
def own_garbage():
    """Earlier tests' objects must not be scanned or finalized during this module's tests, which that would stall."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def time_travel(monkeypatch):
    return TimeTravel(monkeypatch)


def pytest_addoption(parser):
    parser.addoption("--uvloop", action="store_true", help="run async tests, and asyncio.run, on uvloop")


def pytest_configure(config):
    config.addinivalue_line("markers", "asyncio_loop: runs on asyncio's own loop even under --uvloop")
    config.addinivalue_line("markers", "waits: calls wait for a failing dependency to recover, as they do by default")
    if config.getoption("uvloop"):
        asyncio.set_event_loop_policy(uvloop.EventLoopPolicy())
        config.pluginmanager.register(OnUvloop())


class OnUvloop:
    def pytest_asyncio_loop_factories(self, item):
        if item.get_closest_marker("asyncio_loop"):
            return {"asyncio": asyncio.SelectorEventLoop}
        return {"uvloop": uvloop.new_event_loop}

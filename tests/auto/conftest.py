import pytest

import seawall.auto
from seawall.auto import _hook, _patching, _process
from seawall.auto._calls import blocking, call
from seawall.auto._hook.libraries import NOT_COVERED
from tests.auto.support import TIMEOUT
from tests.support.http_server import HttpServer


@pytest.fixture
def protect(monkeypatch):
    """`seawall.auto.protect`, with every patch taken off again after the test."""

    def protect(uncovered=(), **options):
        # A loaded library that is not covered can change when a deadline is lifted, and other tests load several.
        monkeypatch.setattr(_hook, "NOT_COVERED", {name: NOT_COVERED[name] for name in uncovered})
        seawall.auto.protect(**{"timeout": TIMEOUT, **options})

    yield protect
    _hook.stop_watching()
    _patching.undo()
    _process._working_in = None
    blocking._reported.clear()
    call.latest.set(None)


@pytest.fixture
def request_timeout():
    return TIMEOUT


@pytest.fixture
def protected(protect, request_timeout):
    protect(timeout=request_timeout)


@pytest.fixture
def server():
    with HttpServer() as server:
        yield server


@pytest.fixture
def other_server():
    with HttpServer() as server:
        yield server

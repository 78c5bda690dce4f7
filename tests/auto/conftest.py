import pytest

import seawall.auto
from seawall.auto import _hook, _patching, _process
from seawall.auto._calls import blocking, call
from tests.auto.support import TIMEOUT
from tests.support.http_server import HttpServer


@pytest.fixture
def protect(monkeypatch):
    """`seawall.auto.protect`, with every patch taken off again after the test."""
    # A loaded library that is not covered changes when a deadline is lifted, and other tests load several.
    monkeypatch.setattr(_hook, "NOT_COVERED", {})
    yield lambda **options: seawall.auto.protect(**{"timeout": TIMEOUT, **options})
    _hook.stop_watching()
    _patching.undo()
    _process._working_in = None
    blocking._reported.clear()
    call.latest.set(None)


@pytest.fixture
def protected(protect):
    protect()


@pytest.fixture
def server():
    with HttpServer() as server:
        yield server


@pytest.fixture
def other_server():
    with HttpServer() as server:
        yield server

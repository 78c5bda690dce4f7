"""Opening a connection on a thread, as the blocking Redis and SQL clients do."""

import contextvars
import io
import threading

import pytest

from seawall._calls.opening import open_in_time
from seawall._util.threads import ThreadPool
from tests.support.processes import wait_until

tenant = contextvars.ContextVar("tenant")


def test_a_connection_that_opens_after_its_caller_has_left_is_closed():
    release, connection = threading.Event(), io.BytesIO()
    with pytest.raises(LookupError):
        open_in_time(ThreadPool("test", 1), lambda: release.wait(30) and connection, 0.01, LookupError)
    release.set()
    wait_until(lambda: connection.closed, timeout=10)


def test_the_opener_has_the_callers_context_and_its_own_timeout_passes_as_itself():
    def time_out():
        raise TimeoutError(tenant.get())

    tenant.set("ada")
    with pytest.raises(TimeoutError, match="ada"):
        open_in_time(ThreadPool("test", 1), time_out, 30, LookupError)

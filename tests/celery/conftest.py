import pytest
from celery.result import AsyncResult


@pytest.fixture(autouse=True, scope="module")
def results_that_die_quietly():
    """A result unsubscribes from Redis when it is collected, and tries for 20 s if the test's server has stopped."""
    if hasattr(AsyncResult, "__del__"):
        del AsyncResult.__del__

import asyncio
import time
from contextlib import contextmanager

import pytest

import seawall


def api(timeout=10, attempts=3, **settings):
    """A dependency that retries at once."""
    return seawall.Dependency("api", timeout=timeout, retry=seawall.Retry(attempts, base=0.001), **settings)


def only(kinds):
    return pytest.mark.parametrize("kind", kinds)


@contextmanager
def promptly():
    """Well before a hang ends, even on a busy machine."""
    began = time.monotonic()
    yield
    assert time.monotonic() - began < 8


async def until(condition):
    async with asyncio.timeout(15):
        while not condition():
            await asyncio.sleep(0.005)

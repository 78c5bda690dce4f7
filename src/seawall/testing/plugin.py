"""The pytest plugin. It does nothing to a test that asks for none of its fixtures."""

import inspect
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack

import pytest

from seawall._calls.dependency import Dependency
from seawall.testing._scripted import Fault, Script, faults
from seawall.testing._state import reset
from seawall.testing._virtual import VirtualClock, virtual_time
from seawall.testing._waits import no_waiting


@pytest.fixture
def seawall_reset() -> Iterator[None]:
    """Every dependency and rate limiter is as new for this test, and again after it."""
    reset()
    yield
    reset()


@pytest.fixture
def seawall_clock(seawall_reset: None) -> Iterator[VirtualClock]:
    """Virtual time with seeded jitter. An async test runs on an event loop that keeps this time."""
    with virtual_time() as clock:
        yield clock


@pytest.fixture
def seawall_no_waiting() -> Iterator[None]:
    """In this test, a call tries at once where it would have waited for its dependency to recover."""
    with no_waiting():
        yield


@pytest.fixture
def seawall_faults(seawall_reset: None) -> Iterator[Callable[..., Script]]:
    """`seawall_faults(billing, "fail", "hang")` scripts the dependency's attempts for the rest of the test."""
    with ExitStack() as scripts:

        def play(dependency: Dependency, *script: Fault, then: Fault = "ok") -> Script:
            return scripts.enter_context(faults(dependency, *script, then=then))

        yield play


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    clock, wrapped = pyfuncitem.funcargs.get("seawall_clock"), pyfuncitem.obj
    # An asyncio plugin may already have wrapped the test, to run it on a loop that keeps real time.
    test = inspect.unwrap(wrapped, stop=inspect.iscoroutinefunction) if isinstance(clock, VirtualClock) else None
    if not isinstance(clock, VirtualClock) or not inspect.iscoroutinefunction(test):
        return (yield)
    pyfuncitem.obj = lambda **fixtures: clock.run(test(**fixtures))
    try:
        return (yield)
    finally:
        pyfuncitem.obj = wrapped

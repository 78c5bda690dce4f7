"""Each test that takes `world` runs twice, through the sync driver and through the async one, in virtual time."""

import asyncio
from types import FunctionType
from typing import NamedTuple

import pytest

import seawall.events
from seawall.testing import virtual_time


class After(NamedTuple):
    """A step that takes `seconds`, and then ends with `end`."""

    seconds: float
    end: object = "ok"


HANG = After(3600)


class World:
    def __init__(self, clock, is_async):
        self.clock, self.is_async = clock, is_async

    def now(self):
        return self.clock.now()

    def script(self, dependency, *steps, idempotent=True, name=None, **options):
        """A protected function that plays one step an attempt and then repeats the last. Call it as a plain function.

        A step may be a lambda that gives the step. Functions with different names are different endpoints.
        The sync one honours `time_left()`, as a function with `thread=False` must.
        """
        starts, steps = [], list(steps)

        def next_step():
            starts.append(self.now())
            step = steps.pop(0) if len(steps) > 1 else steps[0]
            step = step() if isinstance(step, FunctionType) else step
            return step if isinstance(step, After) else After(0, step)

        def finish(end):
            if isinstance(end, BaseException) or (isinstance(end, type) and issubclass(end, BaseException)):
                raise end
            return end

        def blocking(*args):
            step, left = next_step(), seawall.time_left()
            self.clock.sleep(min(step.seconds, left))
            return finish(TimeoutError if step.seconds > left else step.end)

        async def awaiting(*args):
            step = next_step()
            await asyncio.sleep(step.seconds)
            return finish(step.end)

        options["idempotent"] = idempotent
        if name is not None:
            blocking.__qualname__ = awaiting.__qualname__ = name
        if self.is_async:
            protected = dependency.protect(**options)(awaiting)
        else:
            protected = dependency.protect(thread=False, **options)(blocking)

        def call(*args):
            return self.clock.run(protected(*args)) if self.is_async else protected(*args)

        call.starts, call.steps, call.protected = starts, steps, protected
        return call

    def together(self, function, times, *, gap=0.0):
        """Call a scripted function from that many tasks or threads, `gap` apart. Gives each result or error."""

        async def task(delay):
            await asyncio.sleep(delay)
            return await function.protected()

        async def tasks():
            return await asyncio.gather(*(task(n * gap) for n in range(times)), return_exceptions=True)

        def thread(delay):
            self.clock.sleep(delay)
            return end_of(function)

        if self.is_async:
            return self.clock.run(tasks())
        return [join() for join in [self.clock.spawn(thread, n * gap) for n in range(times)]]


def end_of(function, *args):
    try:
        return function(*args)
    except Exception as error:
        return error


@pytest.fixture
def quick_failures():
    """Replaces the fixture that skips waits: here they take virtual time."""


@pytest.fixture
def clock():
    with virtual_time() as clock:
        yield clock


@pytest.fixture(params=["sync", "async"])
def world(request, clock):
    return World(clock, request.param == "async")


@pytest.fixture
def heard():
    """The events of this test. `heard(Type)` lists those of one type."""
    events = []
    stop = seawall.events.subscribe(events.append)
    yield lambda kind: [event for event in events if isinstance(event, kind)]
    stop()

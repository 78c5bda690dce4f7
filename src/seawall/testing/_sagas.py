"""Runs a saga against every failure at every step, so that each undo is tested before production needs it.

The steps are the user's own, and the decisions are those of the worker's state machine. No time passes.
"""

import asyncio
import json
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from seawall._util import validation
from seawall.durable import Saga, Store
from seawall.durable._message import DEFAULT_MAX_BYTES, dump_data
from seawall.durable.sagas._definition import plan_of, seal
from seawall.testing._saga_run import BlockingCaller, BrokenSaga, Caller, Invariant, SagaRun, Schedule, Signals

__all__ = ["BrokenSaga", "aexplore_saga", "explore_saga"]

MAX_SCHEDULES = 50_000


@dataclass(frozen=True)
class Exploration:
    """How many schedules were run, and how they ended."""

    schedules: int
    completed: int
    compensated: int


def explore_saga(saga: Saga, input: object = None, **options: Any) -> Exploration:
    """As `aexplore_saga`, for a test that is not async.

    Plain functions run in the test's thread with no event loop running, which Django's ORM requires.
    """
    with asyncio.Runner() as runner:
        # This coroutine never suspends, since `BlockingCaller` completes each awaitable on the runner's loop.
        exploring = _explore(BlockingCaller(runner), saga, input, **options)
        try:
            exploring.send(None)
        except StopIteration as ended:
            exploration: Exploration = ended.value
    return exploration


async def aexplore_saga(
    saga: Saga,
    input: object = None,
    *,
    setup: Callable[[], object],
    invariant: Invariant,
    faults: int = 2,
    store: Store | None = None,
    signals: Signals | None = None,
    only: Schedule | None = None,
) -> Exploration:
    """Run the saga under each schedule of up to `faults` faults, the fewest first. Raise `BrokenSaga` if one breaks it.

    `setup()` resets your fakes before each run. `invariant(saga)` gets the ended saga, and asserts or returns False.
    Local steps run in transactions on `store`. `signals` has the data for each `wait_for`, or a function that takes
    the step's context, does what the sender of the signal does, and returns the data.
    """
    options: dict[str, Any] = {"faults": faults, "store": store, "signals": signals, "only": only}
    return await _explore(Caller(store), saga, input, setup=setup, invariant=invariant, **options)


async def _explore(
    calls: Caller,
    saga: Saga,
    input: object,
    *,
    setup: Callable[[], object],
    invariant: Invariant,
    faults: int = 2,
    store: Store | None = None,
    signals: Signals | None = None,
    only: Schedule | None = None,
) -> Exploration:
    seal(saga)
    plan = plan_of(saga)
    input = json.loads(dump_data(input, store.max_bytes if store else DEFAULT_MAX_BYTES))
    validation.count("faults", faults)
    if store is None and (local := [step.name for step in plan if step.local]):
        raise ValueError(f"the step {local[0]!r} is local: give store=, on whose database it can run")
    signals = signals or {}
    if unknown := sorted(signals.keys() - {step.name for step in plan if step.waits_for == "signal"}):
        raise ValueError(f"signals names {unknown[0]!r}, and the saga has no wait_for of that name")
    waiting, ends, undone = deque[Schedule]([only or {}]), Counter[str](), set[str]()
    try:
        while waiting:
            await calls.call(setup)
            run = SagaRun(saga, input, schedule := waiting.popleft(), store, signals, calls)
            record = await run.run()
            if unused := schedule.items() - run.possible:
                if only is not None:
                    raise ValueError(f"this saga cannot meet {dict(unused)}: see the schedule of a BrokenSaga")
                raise run.broken("the saga went another way than before: does setup() reset everything?")
            await run.check(invariant, record)
            ends[record.state] += 1
            undone |= {entry.step for entry in record.history if entry.step and entry.undo}
            if only is None and len(schedule) < faults:
                waiting.extend(run.with_one_more_fault())
            if ends.total() + len(waiting) > MAX_SCHEDULES:
                raise ValueError(f"faults={faults} makes over {MAX_SCHEDULES:,} schedules for this saga: ask for fewer")
    finally:
        if store is not None:
            await calls.call(store._database.close_async)
    never_undone = [step for step in plan if step.local and (step.pivot or step == plan[-1])]
    can_be_undone = [step.name for step in plan if step.undo_attempts and step not in never_undone]
    if only is None and (untested := [name for name in can_be_undone if name not in undone]):
        raise BrokenSaga(f"no schedule ran the undo of {', '.join(untested)}: give an input with which it can complete")
    return Exploration(ends.total(), ends["completed"], ends["compensated"])

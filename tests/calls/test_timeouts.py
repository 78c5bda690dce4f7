import asyncio
import contextlib
import gc
import multiprocessing
import time
import weakref
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import pytest
import uvloop

import seawall
from seawall import AttemptTimeout, DeadlineExceeded, Dependency, Retry
from seawall._calls import deadlines
from seawall.events import TimedOut
from seawall.testing import in_virtual_time
from tests.calls.conftest import HANG, After, end_of


def test_an_attempt_ends_at_the_timeout_and_is_logged(world, caplog):
    error = end_of(world.script(Dependency("billing", timeout=0.5, retry=None), HANG))
    assert isinstance(error, AttemptTimeout if world.is_async else TimeoutError)
    assert world.now() == pytest.approx(0.5)
    assert f"billing: {'awaiting' if world.is_async else 'blocking'} timed out after 500 ms" in caplog.text


def test_total_timeout_covers_attempts_and_backoff(world):
    function = world.script(Dependency("billing", timeout=1, total_timeout=1.5), HANG)
    assert isinstance(end_of(function), DeadlineExceeded if world.is_async else TimeoutError)
    assert (world.now(), len(function.starts)) == (pytest.approx(1.5), 2)


def test_the_automatic_total_has_room_for_every_attempt(world):
    billing = Dependency("billing", timeout=2, retry=Retry(attempts=4, base=1, jitter="additive"))
    assert world.script(billing, HANG, HANG, HANG, After(1.99))() == "ok"
    assert world.now() < billing.total_timeout


def test_a_deadline_shortens_the_attempt(world):
    with seawall.deadline(timedelta(milliseconds=200)):
        error = end_of(world.script(Dependency("billing", timeout=1), HANG))
    assert isinstance(error, DeadlineExceeded if world.is_async else TimeoutError)
    assert world.now() == pytest.approx(0.2)


@pytest.mark.parametrize("seconds", [0, -1])
def test_nothing_is_called_past_the_deadline(world, seconds):
    function = world.script(Dependency("billing", timeout=1), "ok")
    with seawall.deadline(seconds), pytest.raises(DeadlineExceeded):
        function()
    assert not function.starts


def test_deadlines_nest_and_only_shorten(clock):
    assert seawall.time_left() is None
    with seawall.deadline(2):
        with seawall.deadline(9):
            assert seawall.time_left() == 2
        with seawall.deadline(1):
            assert seawall.time_left() == 1
            with seawall.detached():
                assert seawall.time_left() is None
        clock.sleep(5)
        assert seawall.time_left() == 0
    assert seawall.time_left() is None


def test_the_function_sees_its_attempts_time(clock):
    assert Dependency("billing", timeout=0.5).call(seawall.time_left, idempotent=True, thread=False) == 0.5
    assert seawall.time_left() is None


@in_virtual_time
async def test_a_deadline_ends_with_its_block_for_tasks_too():
    async def background():
        before = seawall.time_left()
        with seawall.deadline(10):
            await asyncio.sleep(5)
            return before, seawall.time_left()

    with seawall.deadline(1):
        task = asyncio.create_task(background())
        await asyncio.sleep(0)
    assert await task == (1, 5)


@in_virtual_time
async def test_a_task_that_starts_its_successor_builds_no_chain():
    depth = asyncio.Future()

    async def generation(number):
        with seawall.deadline(10):
            if number:
                asyncio.ensure_future(generation(number - 1))  # noqa: RUF006
                await asyncio.sleep(0)
                return
            scope, links = deadlines.current.get(), 0
            while scope:
                scope, links = scope.outer, links + 1
            depth.set_result(links)

    await generation(200)
    assert await depth <= 3


@in_virtual_time
async def test_a_task_that_outlives_an_attempt_is_bounded_on_its_own():
    billing = Dependency("billing", timeout=1, retry=None)

    async def start():
        task = asyncio.create_task(billing.acall(asyncio.sleep, 99, idempotent=True))
        await asyncio.sleep(0.1)
        return [task]

    [task] = await billing.acall(start, idempotent=True)
    with pytest.raises(TimeoutError):
        await task
    assert asyncio.get_running_loop().time() == pytest.approx(1)


def test_an_overrun_is_reported_and_its_result_kept(clock, heard):
    billing = Dependency("billing", timeout=1)
    assert billing.call(lambda: clock.sleep(3) or "paid", idempotent=False, thread=False) == "paid"
    [event] = heard(TimedOut)
    assert (event.overran, event.seconds, billing.stats().overruns) == (True, 3, 1)


def test_an_overrun_is_logged_with_nobody_listening(clock, caplog):
    billing = Dependency("billing", timeout=1)
    for seconds in (0, 3):
        billing.call(clock.sleep, seconds, idempotent=False, thread=False)
    assert "took 3.0 s, overrunning the 1.0 s timeout" in caplog.text


@in_virtual_time
async def test_our_timeout_inside_the_callers_leaves_the_callers_working():
    billing, delays = Dependency("billing", timeout=0.1), [9, 9, 0]
    with pytest.raises(TimeoutError) as outer:
        async with asyncio.timeout(5):
            assert await billing.acall(lambda: asyncio.sleep(delays.pop(0), "ok"), idempotent=True) == "ok"
            await asyncio.sleep(99)
    assert not isinstance(outer.value, seawall.SeawallError)
    assert (asyncio.get_running_loop().time(), billing.stats().timeouts) == (pytest.approx(5), 2)
    assert asyncio.current_task().cancelling() == 0


@in_virtual_time
async def test_our_timeout_inside_a_task_group_harms_no_sibling():
    billing, delays = Dependency("billing", timeout=0.1), [9, 0]
    async with asyncio.TaskGroup() as group:
        sibling = group.create_task(asyncio.sleep(1, "done"))
        assert await billing.acall(lambda: asyncio.sleep(delays.pop(0), "ok"), idempotent=True) == "ok"
    assert sibling.result() == "done"


@pytest.mark.parametrize("at", [0.05, 0.1])
@in_virtual_time
async def test_the_callers_cancellation_passes_through_even_at_our_timeout(at):
    billing = Dependency("billing", timeout=0.1, transient=(Exception, BaseException))

    async def slow_to_stop():
        try:
            await asyncio.sleep(9)
        finally:
            await asyncio.sleep(0.01)

    task = asyncio.create_task(billing.acall(slow_to_stop, idempotent=True))
    await asyncio.sleep(at + 0.001)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    stats = billing.stats()
    assert (stats.attempts, stats.failures, stats.in_flight) == (1, at >= billing.timeout, 0)


@in_virtual_time
async def test_a_cancellation_that_the_function_disguises_gets_no_retry_or_fallback():
    billing = Dependency("billing", timeout=1)

    async def disguise():
        try:
            await asyncio.sleep(9)
        except asyncio.CancelledError:
            raise ConnectionError from None

    task = asyncio.create_task(billing.acall(disguise, idempotent=True, fallback=seawall.Fallback(default=0)))
    await asyncio.sleep(0.1)
    task.cancel()
    with pytest.raises(ConnectionError):
        await task
    assert (billing.stats().attempts, billing.stats().failures) == (1, 0)


@in_virtual_time
async def test_a_call_during_clean_up_after_a_cancellation_still_times_out():
    billing = Dependency("billing", timeout=1, retry=None)
    asyncio.current_task().cancel()
    with contextlib.suppress(asyncio.CancelledError):
        await asyncio.sleep(1)
    with pytest.raises(AttemptTimeout):
        await billing.acall(asyncio.sleep, 9, idempotent=True)


def test_ctrl_c_passes_through_uncounted(world):
    billing = Dependency("billing", timeout=1, transient=(Exception,))
    with pytest.raises(KeyboardInterrupt):
        world.script(billing, KeyboardInterrupt)()
    stats = billing.stats()
    assert (stats.attempts, stats.failures, stats.in_flight) == (1, 0, 0)


@in_virtual_time
async def test_an_inner_call_can_fall_back_when_the_outer_time_ends():
    recs = Dependency("recs", timeout=5)
    suggest = recs.protect(idempotent=True, fallback=seawall.Fallback(default="none"))(asyncio.sleep)
    assert await Dependency("page", timeout=1).acall(suggest, 99, idempotent=True) == "none"


@in_virtual_time
async def test_calls_with_different_timeouts_share_one_timer_and_each_ends_on_time():
    async def ends_at(timeout):
        with pytest.raises(AttemptTimeout):
            await Dependency("billing", timeout=timeout, retry=None).acall(asyncio.sleep, 99, idempotent=True)
        return asyncio.get_running_loop().time()

    timeouts = [5, 1, 3, 0.5, 8]
    assert await asyncio.gather(*map(ends_at, timeouts)) == pytest.approx(timeouts)


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_real_loops_one_after_another(run):
    billing = Dependency("billing", timeout=0.02, retry=None)
    for _ in range(2):
        with pytest.raises(AttemptTimeout):
            run(billing.acall(asyncio.sleep, 30, idempotent=True))


@pytest.mark.parametrize("jump", [-3600, 3600])
def test_the_system_clock_changes_nothing(monkeypatch, jump):
    billing = Dependency("billing", timeout=60, retry=None, breaker=seawall.Breaker(seawall.Consecutive(1), 60))
    with pytest.raises(ConnectionError):
        billing.call(lambda: (_ for _ in ()).throw(ConnectionError()), idempotent=True, thread=False)
    real = time.time
    with seawall.deadline(60):
        monkeypatch.setattr(time, "time", lambda: real() + jump)
        assert 30 < seawall.time_left() <= 60
        with pytest.raises(seawall.CircuitOpen) as refusal:
            billing.call(int, idempotent=True, thread=False)
    assert 30 < refusal.value.retry_after <= 60


@in_virtual_time
async def test_a_call_that_outlives_the_deadlines_block_retries_with_its_full_time():
    delays = [9, 0.5]
    call = Dependency("billing", timeout=1).acall(lambda: asyncio.sleep(delays.pop(0), "ok"), idempotent=True)
    with seawall.deadline(0.2):
        task = asyncio.create_task(call)
        await asyncio.sleep(0.1)
    assert await task == "ok"


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_worker_forked_inside_a_deadline_does_not_keep_it():
    with seawall.deadline(60), ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        assert pool.submit(seawall.time_left).result() is None


@in_virtual_time
async def test_a_task_that_starts_its_successor_inside_a_call_is_freed():
    billing, tasks, done = Dependency("billing", timeout=1), [], asyncio.Event()

    @billing.protect(idempotent=True)
    async def poll():
        if len(tasks) == 20:
            done.set()
            await asyncio.sleep(0.5)
        else:
            tasks.append(weakref.ref(asyncio.create_task(poll())))

    await poll()
    await done.wait()
    gc.collect()
    assert [task for task in tasks[:-1] if task() is not None] == []

import asyncio
import logging
import signal
import threading
import time

import pytest

import seawall.events
from seawall import Breaker, Consecutive, Dependency
from seawall._util import events
from seawall._util.text import describe_error
from seawall.events import AttemptEnded, CallEnded
from tests.calls.conftest import After, end_of


def test_every_attempt_and_call_is_told(world, heard):
    billing = Dependency("billing", timeout=1, retry=seawall.Retry(jitter=None))
    function = world.script(billing, After(0.2, ConnectionError), After(0.3))
    function(), function()
    attempts = [(event.number, event.outcome, round(event.seconds, 3)) for event in heard(AttemptEnded)]
    assert attempts == [(1, "transient", 0.2), (2, "success", 0.3), (1, "success", 0.3)]
    assert {(event.dependency, event.timed_out) for event in heard(AttemptEnded) + heard(CallEnded)} == {
        ("billing", False)
    }
    calls = [(event.attempts, event.outcome, round(event.seconds, 3)) for event in heard(CallEnded)]
    assert calls == [(2, "success", 0.6), (1, "success", 0.3)]


def test_a_call_cancelled_at_any_stage_is_told_once(clock, heard):
    billing = Dependency("billing", timeout=9, retry=seawall.Retry(base=5, jitter=None), bulkhead=seawall.Bulkhead(1))

    async def fail():
        raise ConnectionError

    async def cancel_three():
        functions = fail, lambda: asyncio.sleep(8), lambda: asyncio.sleep(8)
        tasks = [asyncio.create_task(billing.acall(function, idempotent=True)) for function in functions]
        await asyncio.sleep(1)
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)

    clock.run(cancel_three())
    assert [event.outcome for event in heard(CallEnded)] == ["ignored"] * 3


def test_a_listener_that_raises_or_calls_back_does_no_harm(world, caplog):
    billing = Dependency("billing", timeout=1, breaker=Breaker(Consecutive(2)))

    def listener(event):
        billing.stats()
        end_of(lambda: billing.call(int, idempotent=True, thread=False))
        raise RuntimeError("a broken listener")

    stop = seawall.events.subscribe(listener)
    try:
        assert world.script(billing, ConnectionError, "ok")() == "ok"
    finally:
        stop()
    assert "a broken listener" in caplog.text
    assert billing.stats().in_flight == 0


def test_an_outage_logs_a_few_lines_and_counts_the_rest(world, caplog):
    billing = Dependency("billing", timeout=1, retry=None, breaker=Breaker(Consecutive(1), open_for=60))
    function = world.script(billing, ConnectionError)
    for _ in range(301):
        end_of(function)
    world.clock.sleep(10)
    end_of(function)
    refusals = [record.getMessage() for record in caplog.records if "not called" in record.getMessage()]
    assert len(refusals) == 6
    assert refusals[-1].endswith("(295 more like it were not logged)")
    assert ("seawall", logging.WARNING, "billing: the breaker is open") in caplog.record_tuples


def test_a_good_call_logs_nothing(world, caplog, heard):
    caplog.set_level(logging.DEBUG, "seawall")
    world.script(Dependency("billing", timeout=1), "ok")()
    assert not caplog.records


@pytest.mark.parametrize(
    "message",
    [
        "failed for url 'https://ada:SECRET@api.test/v1'",
        "failed for url 'https://api.test/hooks/SECRET'",
        "Max retries exceeded with url: /v1/SECRET?key=SECRET (Caused by",
        "url='http://api.test/v1?email=ada@example.com&key=SECRET'",
        "cannot reach redis://ops:SECRET/x@db.test",
        "GET /v1?key=SECRET failed",
        "cannot reach postgresql://ada:p@SECRET@db.test/shop",
        "deadlock\n[parameters: ('SECRET',)]",
    ],
)
def test_secrets_stay_out_of_the_log(message):
    assert "SECRET" not in describe_error(OSError(message))


def test_an_errors_text_cannot_forge_a_line_or_fill_the_log():
    line = describe_error(OSError("a\rERROR \x1b[31mforged" + "x" * 10**6))
    assert line.isprintable() and len(line) < 300


def test_a_url_keeps_its_origin():
    assert describe_error(OSError("for 'https://a:b@api.test:81/x?y=1'")) == "OSError: for 'https://api.test:81'"
    assert describe_error(OSError("redis://cache.test:81: full")) == "OSError: redis://cache.test:81 full"


def test_a_functions_own_timeout_is_not_logged_as_ours(world, caplog):
    end_of(world.script(Dependency("billing", timeout=1, retry=None), TimeoutError))
    assert "timed out after 0 ms, by a limit of its own within the 1.0 s timeout" in caplog.text


@pytest.mark.parametrize("at_the_end", [False, True])
def test_a_signal_during_the_wait_for_a_dependencys_lock_passes_as_itself_and_keeps_no_slot(at_the_end):
    billing, held = Dependency("billing", timeout=30), threading.Event()

    def hold_and_interrupt():
        with billing._state.lock:
            held.set()
            time.sleep(0.2)
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
            time.sleep(0.2)

    def contend():
        other.start()
        held.wait(30)

    other = threading.Thread(target=hold_and_interrupt)
    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    billing.call(lambda: None, idempotent=True, thread=False)  # so that the next takes the quick way out
    try:
        with pytest.raises(KeyboardInterrupt):
            if not at_the_end:
                contend()
            billing.call(contend if at_the_end else int, idempotent=True, thread=False)
    finally:
        other.join()
        signal.signal(signal.SIGUSR1, before)
    assert billing.stats().in_flight == 0


def test_a_signal_that_comes_while_another_thread_logs_passes_as_itself():
    logging_now, done = threading.Event(), threading.Event()

    class Group:
        def __hash__(self):  # asked with the quota's lock held
            if not logging_now.is_set():
                logging_now.set()
                done.wait(0.2)
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)
                done.wait(30)
            return 0

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    other = threading.Thread(target=events.log, args=[logging.INFO, Group(), "theirs"])
    try:
        with pytest.raises(KeyboardInterrupt):
            other.start()
            logging_now.wait(30)
            events.log(logging.INFO, "ours", "ours")
    finally:
        done.set()
        other.join()
        signal.signal(signal.SIGUSR1, before)


def test_ending_one_subscription_keeps_another_of_the_same_function():
    heard = []
    listener = heard.append
    end_first, end_second = seawall.events.subscribe(listener), seawall.events.subscribe(listener)
    end_first()
    end_first()
    seawall.Dependency("api", timeout=1).call(int, idempotent=True, thread=False)
    end_second()
    assert heard
    assert len(heard) == len({id(event) for event in heard})

import asyncio
import itertools
import pickle

import httpx
import pytest

import seawall
import seawall.testing
from seawall import Breaker, Consecutive, Dependency, Outcome, Retry
from seawall.events import GaveUp, Retrying
from tests.calls.conftest import After, end_of


def status_error(status, **headers):
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    response = httpx.Response(status, headers=headers, request=httpx.Request("GET", "http://billing.test/"))
    return httpx.HTTPStatusError(str(status), request=response.request, response=response)


def waits(function):
    return [after - before for before, after in itertools.pairwise(function.starts)]


def test_a_transient_error_is_retried(world, heard):
    billing = Dependency("billing", timeout=1)
    assert world.script(billing, ConnectionError, TimeoutError, 7)() == 7
    stats = billing.stats()
    assert (stats.calls, stats.attempts, stats.retries, stats.failures, stats.successes) == (1, 3, 2, 2, 1)
    assert [event.number for event in heard(Retrying)] == [2, 3]


def test_the_caller_gets_the_last_error_with_the_reason(world, heard):
    last = ConnectionResetError("third")
    error = end_of(world.script(Dependency("billing", timeout=1), ConnectionError, ConnectionError, last))
    assert error is last
    [note] = error.__notes__
    assert note.startswith("billing: gave up after 3 attempts, no attempts are left;")
    assert [event.reason for event in heard(GaveUp)] == ["attempts"]


@pytest.mark.parametrize("error", [ValueError("a bug"), status_error(404), status_error(500)])
def test_what_is_not_transient_gets_one_attempt(world, error):
    function = world.script(Dependency("billing", timeout=1), error)
    assert end_of(function) is error
    assert len(function.starts) == 1


@pytest.mark.parametrize("error", [ConnectionRefusedError, TimeoutError])
def test_a_write_is_not_retried(world, error):
    function = world.script(Dependency("billing", timeout=1), error, idempotent=False)
    assert "not idempotent" in end_of(function).__notes__[0]
    assert len(function.starts) == 1


def test_transient_adds_types_and_statuses(world):
    billing = Dependency("billing", timeout=1, transient=(KeyError, 500))
    assert world.script(billing, KeyError, status_error(500), "ok")() == "ok"


def test_a_returned_response_is_judged_and_the_last_one_returned(world):
    responses = [httpx.Response(503) for _ in range(3)]
    assert world.script(Dependency("billing", timeout=1), *responses)() is responses[-1]


def test_classify_judges_results_and_errors(world):
    def classify(end):
        return Outcome.TRANSIENT if end == {"busy": True} else "ignored" if isinstance(end, TimeoutError) else None

    function = world.script(Dependency("billing", timeout=1, classify=classify), {"busy": True}, TimeoutError, "ok")
    assert isinstance(end_of(function), TimeoutError)
    assert len(function.starts) == 2


def test_a_broken_classify_does_not_lose_the_result(world, caplog):
    assert world.script(Dependency("billing", timeout=1, classify=lambda end: 1 / 0), "paid")() == "paid"
    assert "classify= failed" in caplog.text


@pytest.mark.parametrize(
    ("jitter", "ranges"),
    [
        ("full", [(0, 1), (0, 2), (0, 3)]),
        ("additive", [(1, 2), (2, 3), (3, 4)]),
        (None, [(1, 1), (2, 2), (3, 3)]),
    ],
)
def test_waits_double_up_to_the_cap_and_fill_their_range(jitter, ranges):
    retry = Retry(base=1, cap=3, jitter=jitter)
    assert [(retry.backoff(n, 0.0), retry.backoff(n, 1.0)) for n in (1, 2, 3)] == ranges
    assert retry.backoff(10**6, 1.0) == ranges[-1][1]


def test_callers_that_fail_together_come_back_apart(world):
    billing = Dependency("billing", timeout=1, retry=Retry(attempts=2, budget=None), breaker=None)
    function = world.script(billing, ConnectionError)
    world.together(function, 20)
    assert len(set(function.starts[20:])) == 20
    assert max(function.starts) <= 0.1


def test_the_budget_holds_retries_to_a_tenth(world):
    billing = Dependency("billing", timeout=1, retry=Retry(base=1e-6, budget=0.1), breaker=None)
    function = world.script(billing, ConnectionError)
    errors = [end_of(function) for _ in range(200)]
    assert billing.stats().retries == 29  # 10 to begin with, and a tenth of each call after the first
    assert "the budget is empty" in errors[-1].__notes__[0]
    world.clock.sleep(3)
    assert billing.stats().budget == pytest.approx(3.9, abs=0.01)
    world.clock.sleep(60)
    assert billing.stats().budget == 10


def test_the_budget_can_be_lifted(world):
    billing = Dependency("billing", timeout=1, retry=Retry(budget=None), breaker=None)
    function = world.script(billing, ConnectionError)
    for _ in range(30):
        end_of(function)
    assert len(function.starts) == 90


@pytest.mark.parametrize(
    ("budget", "steps", "all_retried"), [("auto", "x...", True), ("auto", "xxx..", False), (0.1, "x...", False)]
)
def test_beyond_the_automatic_budget_retries_go_while_most_attempts_succeed(world, budget, steps, all_retried):
    billing = Dependency("billing", timeout=1, retry=Retry(base=1e-6, budget=budget), breaker=None)
    function = world.script(billing, *[ConnectionError if step == "x" else "ok" for step in steps] * 200)
    notes = [note for _ in range(200) for note in getattr(end_of(function), "__notes__", ())]
    assert any("the budget is empty" in note for note in notes) is not all_retried


def test_the_automatic_budget_gives_no_retries_while_few_attempts_succeed(world):
    billing = Dependency("billing", timeout=1, breaker=None)
    function = world.script(billing, *[*[status_error(503)] * 9, "ok"] * 20)
    *_, last = [end for _ in range(50) if (end := end_of(function)) != "ok"]
    assert "not retried, the dependency keeps failing" in last.__notes__[0]
    assert billing.stats().budget >= 1


def test_a_classic_breaker_stops_retries_during_a_streak_of_five(world):
    function = world.script(Dependency("billing", timeout=1, breaker=Breaker(Consecutive(99))), ConnectionError)
    errors = [end_of(function) for _ in range(4)]
    assert len(function.starts) == 3 + 2 + 1 + 1
    assert "keeps failing" in errors[-1].__notes__[0]


@pytest.mark.parametrize(
    "headers",
    [
        {"Retry_After": "1"},
        {"retry_after_ms": "1000", "Retry_After": "9"},
        {"Retry_After": "Wed, 21 Oct 2015 07:28:01 GMT", "Date": "Wed, 21 Oct 2015 07:28:00 GMT"},
    ],
)
def test_retry_after_is_obeyed_even_under_a_short_timeout(world, headers):
    function = world.script(Dependency("billing", timeout=0.05), status_error(429, **headers), "ok")
    assert function() == "ok"
    assert 1 <= waits(function)[0] <= 1.1


@pytest.mark.parametrize("wait", ["3600", "inf"])
def test_a_long_retry_after_ends_the_call_at_once(world, wait):
    assert end_of(world.script(Dependency("billing", timeout=1), status_error(503, Retry_After=wait), "ok")) != "ok"
    assert world.now() == 0


def test_a_backoff_past_the_deadline_is_not_slept(world):
    function = world.script(Dependency("billing", timeout=0.1, retry=Retry(base=1, jitter="additive")), ConnectionError)
    with seawall.deadline(0.3):
        error = end_of(function)
    assert isinstance(error, ConnectionError)
    assert "no time" in error.__notes__[0]
    assert world.now() == 0


def test_do_not_retry_from_the_server_is_obeyed(world):
    function = world.script(Dependency("billing", timeout=1), status_error(503, X_Should_Retry="False"))
    end_of(function)
    assert len(function.starts) == 1


def test_a_refused_retry_leaves_the_real_error(world):
    billing = Dependency("billing", timeout=1, retry=Retry(jitter=None), breaker=Breaker(Consecutive(2)))
    errors = world.together(world.script(billing, After(0.01, ConnectionError)), 2, gap=0.05)
    assert [type(error) for error in errors] == [ConnectionError, ConnectionError]
    assert "the next attempt was refused (circuit open)" in errors[0].__notes__[0]


def test_one_error_object_raised_in_many_calls_is_retried_each_time(world):
    error = ConnectionError()
    function = world.script(Dependency("billing", timeout=1, breaker=None), error)
    end_of(function), end_of(function)
    assert len(function.starts) == 6
    assert len(error.__notes__) == 1


def chained(error):
    wrapper = ConnectionError("wrapped")
    wrapper.__cause__ = error
    return wrapper


@pytest.mark.parametrize("wrap", [lambda error: error, chained, lambda error: ExceptionGroup("tasks", [error])])
def test_three_layers_make_three_calls(clock, wrap):
    calls = []

    def layer(name, below):
        @Dependency(name, timeout=30).protect(idempotent=True, thread=False)
        def function():
            try:
                return below()
            except Exception as error:
                passed_on = wrap(error)
            raise passed_on

        return function

    def bottom():
        calls.append(1)
        raise ConnectionError

    assert isinstance(end_of(layer("gateway", layer("service", layer("store", bottom)))), Exception)
    assert len(calls) == 3


def test_a_spent_response_is_not_retried_once_raised(world):
    inner = world.script(Dependency("store", timeout=1), status_error(503).response)
    outer = Dependency("service", timeout=30)
    with pytest.raises(httpx.HTTPStatusError):
        outer.call(lambda: inner().raise_for_status(), idempotent=True, thread=False)
    assert len(inner.starts) == 3


def test_a_rejection_below_is_neither_retried_nor_counted(world):
    service = Dependency("service", timeout=1, transient=(Exception,))
    function = world.script(service, seawall.CircuitOpen("store"))
    assert isinstance(end_of(function), seawall.CircuitOpen)
    assert (service.stats().attempts, service.stats().failures) == (1, 0)


@pytest.mark.parametrize(
    ("faults", "unknown"), [(["refuse"], False), (["hang", "refuse"], True), (["fail"], True), ([ValueError], True)]
)
def test_outcome_unknown_looks_at_every_attempt(world, faults, unknown):
    billing = Dependency("billing", timeout=1)
    with seawall.testing.faults(billing, *faults, then=faults[-1]):
        error = end_of(world.script(billing, "ok"))
    assert seawall.outcome_unknown(error) is unknown
    assert seawall.outcome_unknown(pickle.loads(pickle.dumps(error))) is unknown


def test_the_outcome_of_a_refused_call_is_known(world):
    with seawall.deadline(0):
        error = end_of(world.script(Dependency("billing", timeout=1), "ok"))
    assert isinstance(error, seawall.DeadlineExceeded)
    assert not seawall.outcome_unknown(error)


def test_calls_nested_in_one_dependency_share_a_slot_a_count_and_a_loop(world):
    billing = Dependency("billing", timeout=1, bulkhead=seawall.Bulkhead(limit=1))
    request = world.script(billing, ConnectionError)
    with pytest.raises(ConnectionError):
        billing.call(request, idempotent=True, thread=False)
    stats = billing.stats()
    assert (len(request.starts), stats.calls, stats.attempts, stats.failures, stats.in_flight) == (3, 1, 3, 3, 0)


def test_a_nested_failure_counts_though_the_function_swallows_it(world):
    billing = Dependency("billing", timeout=1)
    request = world.script(billing, httpx.Response(503))
    assert billing.call(lambda: request().status_code, idempotent=True, thread=False) == 503
    assert (billing.stats().failures, billing.stats().successes) == (1, 0)


def test_a_task_group_of_transient_errors_is_retried(clock):
    attempts = []

    async def fail():
        raise ConnectionError

    async def fan_out():
        attempts.append(1)
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    with pytest.raises(ExceptionGroup):
        clock.run(Dependency("billing", timeout=1).acall(fan_out, idempotent=True))
    assert len(attempts) == 3

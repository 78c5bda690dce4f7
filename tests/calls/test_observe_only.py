import seawall
from seawall import Breaker, Bulkhead, Consecutive, Dependency
from seawall._calls.classify.retry_info import are_retries_exhausted
from seawall._calls.waiting import may_wait
from seawall.events import Observed
from tests.calls.conftest import After, end_of


def observed(**settings):
    return Dependency("billing", timeout=1, observe_only=True, **settings)


def test_a_slow_call_is_not_cut_short(world):
    billing = observed()
    assert world.script(billing, After(5))() == "ok"
    assert billing.stats().would_have == {"cut_short": 1}


def test_an_error_passes_untouched(world):
    billing, error = observed(), ConnectionError()
    with seawall.Trail() as trail:
        assert end_of(world.script(billing, error, fallback=seawall.Fallback(default=[]))) is error
    assert (hasattr(error, "__notes__"), are_retries_exhausted(error), trail.retries_exhausted, trail.degraded) == (
        False,
        False,
        False,
        set(),
    )
    assert (billing.stats().attempts, billing.stats().would_have) == (1, {"retry": 1, "fall_back": 1})


def test_the_breaker_keeps_its_course_and_refuses_nothing(world, heard):
    billing = observed(retry=None, breaker=Breaker(Consecutive(1), open_for=10))
    function = world.script(billing, ConnectionError, "ok")
    end_of(function)
    assert (function(), function(), billing.stats().state) == ("ok", "ok", "open")
    world.clock.sleep(10)
    assert (function(), billing.stats().state, billing.stats().rejections) == ("ok", "closed", 0)
    assert [(event.action, event.reason) for event in heard(Observed)] == [("refuse", "circuit_open")] * 2


def test_nobody_waits_for_a_slot_or_a_turn(world):
    billing = observed(bulkhead=Bulkhead(limit=1, queue=1), rate_limit="3/minute")
    assert world.together(world.script(billing, After(0.5)), 4) == ["ok"] * 4
    assert (world.now(), billing.stats().in_flight) == (0.5, 0)
    assert billing.stats().would_have == {"delay": 2, "refuse": 2}


def test_a_spent_deadline_stops_nothing(clock):
    billing = observed()
    with seawall.deadline(0):
        assert billing.call(int, idempotent=True, thread=True) == 0
    assert billing.stats().would_have == {"refuse": 1}


def test_a_fallback_that_is_only_observed_does_not_stop_calls_inside_from_waiting():
    @observed().protect(idempotent=True, thread=False, fallback=seawall.Fallback(default=[]))
    def page():
        return may_wait(is_async=False)

    assert page() is True

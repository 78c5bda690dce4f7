"""One suite for memory, Redis and Redis Cluster. The script runs on the real server, and reads the test's clock."""

import uuid
from fractions import Fraction

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from seawall import RateLimited
from seawall._calls.rate_limiter.limiter import RateLimiter
from seawall._policies.rate_limit.rates import RateLimit
from seawall._util import clock as seawall_clock
from seawall.redis._rate_limits import limits as redis_limits
from seawall.testing import virtual_time
from tests.calls.rate_limiter.conftest import patient_store

ALGORITHMS = ["token_bucket", "sliding_window", "fixed_window", "leaky_bucket"]
EPOCH = 1_800_000_000 * 10**6


@pytest.fixture(params=["memory", "server", "cluster"])
def make(request, monkeypatch):
    if request.param == "memory":
        yield RateLimiter
        return
    source, storage = redis_limits.SOURCE, redis_limits._SharedStorage
    assert source.count("redis.call('TIME')") == 1
    # Keys expire in real time, so they are kept for an hour longer.
    assert source.count("/ 1000 + 1000)") == 1
    source = source.replace("/ 1000 + 1000)", "/ 1000 + 3600000)")
    monkeypatch.setattr(redis_limits, "SOURCE", source.replace("redis.call('TIME')", "{0, ARGV[1]:sub(-16)}"))
    script_arguments = storage._script_arguments

    def with_the_time(*args):
        keys, argument = script_arguments(*args)
        return keys, b"%b%016d" % (argument, EPOCH + round(seawall_clock.now() * 1e6))

    monkeypatch.setattr(storage, "_script_arguments", with_the_time)
    monkeypatch.setattr(storage, "_decide_locally", lambda self, error, *args: pytest.fail(f"Redis failed: {error}"))
    store = patient_store(request.getfixturevalue(request.param).url)

    def make(limits):
        return RateLimiter(limits, store=store, name=uuid.uuid4().hex)

    make("1/s").hit()  # connect on the real clock
    yield make
    store.close()


@pytest.fixture
def clock(make):
    with virtual_time() as clock:
        yield clock


def admitted(limiter, times, key="k"):
    return sum(bool(limiter.hit(key)) for _ in range(times))


def figures(decision):
    return decision.allowed, decision.remaining, decision.retry_after, decision.reset_after, decision.limit


def test_a_token_bucket_bursts_and_then_drips(make, clock):
    limiter = make(RateLimit("60/minute", burst=5))
    assert [limiter.hit("k").remaining for _ in range(5)] == [4, 3, 2, 1, 0]
    assert figures(limiter.hit("k"))[:4] == (False, 0, 1, 5)
    clock.sleep(2.5)
    assert admitted(limiter, 5) == 2
    clock.sleep(3600)
    assert admitted(limiter, 9) == 5


def test_thirds_of_a_second_lose_nothing_to_rounding(make, clock):
    limiter = make("3/second")
    for _ in range(20):
        assert admitted(limiter, 4) == 3
        clock.sleep(1)


def test_a_rate_above_one_a_microsecond_is_exact(make, clock):
    limiter = make("700,000,001/second")
    assert limiter.hit(cost=700_000_001)
    clock.sleep(0.5)
    assert not limiter.hit(cost=350_000_001)
    assert limiter.hit(cost=350_000_000).remaining == 0


def test_a_sliding_window_never_passes_three_in_ten_seconds(make, clock):
    limiter, passed = make(RateLimit("2 per 10 seconds", algorithm="sliding_window")), []
    for gap in [0, 9.5] + [0.25] * 160:
        clock.sleep(gap)
        passed += [clock.now()] * admitted(limiter, 1)
    assert passed == [0, 9.5, 10, 19.5, 20, 29.5, 30, 39.5, 40, 49.5]


def test_a_sliding_window_waits_for_enough_units_to_leave(make, clock):
    limiter = make(RateLimit("10/minute", algorithm="sliding_window"))
    for cost in (1, 2, 3, 4):
        assert limiter.hit(cost=cost)
        clock.sleep(10)
    assert [limiter.hit(cost=cost).retry_after for cost in range(1, 11)] == [20, 30, 30, 40, 40, 40, 50, 50, 50, 50]


def test_a_fixed_window_opens_with_the_first_call(make, clock):
    limiter = make(RateLimit("3/minute", algorithm="fixed_window"))
    clock.sleep(17)
    assert limiter.hit("k")
    clock.sleep(59)
    assert admitted(limiter, 5) == 2
    assert limiter.hit("k").retry_after == 1
    clock.sleep(1)
    assert admitted(limiter, 5) == 3


def test_a_leaky_bucket_spaces_calls_evenly(make, clock):
    limiter, times = make(RateLimit("4/second", algorithm="leaky_bucket")), []
    assert admitted(limiter, 4, key="other") == 1
    for cost in (1, 1, 3, 1):
        limiter.acquire("k", cost=cost)
        times.append(clock.now())
    assert times == [0, 0.25, 0.5, 1.25]


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_several_limits_are_taken_all_or_none(make, clock, algorithm):
    narrow, wide = RateLimit("1/second", algorithm=algorithm), RateLimit("3/day", algorithm="fixed_window")
    limiter = make([wide, narrow])
    for _ in range(2):
        assert admitted(limiter, 10) == 1
        assert limiter.hit("k").limit == narrow
        clock.sleep(1)
    assert admitted(limiter, 10) == 1
    assert figures(limiter.hit("k")) == (False, 0, 86398, 86398, wide)


def test_keys_are_apart_whatever_they_hold(make, clock):
    limiter = make("1/hour")
    keys = ["", "a", "A", "{a}", "}{", "a\r\n", "\ud800", "x" * 10_000, "x" * 10_001, 7]
    assert all(limiter.hit(key) for key in keys)
    assert not any(limiter.hit(key) for key in [*keys, "7", b"a"])


def test_a_turn_that_is_too_late_takes_nothing(make, clock):
    limiter = make("1/minute")
    limiter.acquire()
    with pytest.raises(RateLimited) as refusal:
        limiter.acquire(max_wait=59)
    assert (refusal.value.retry_after, clock.now()) == (60, 0)
    limiter.acquire(max_wait=60)
    assert clock.now() == 60


def fits(limit, history, now, cost):
    """Each algorithm's definition, worked out slowly from all the calls that were let through."""
    period, rate = Fraction(limit.microseconds, 10**6), Fraction(limit.count * 10**6, limit.microseconds)

    def since(start):
        return sum(units for time, units in history if time >= start)

    if limit.algorithm == "token_bucket":
        return all(since(time) + cost <= limit.burst + (now - time) * rate for time, _ in history)
    if limit.algorithm == "leaky_bucket":
        return all(now >= time + units / rate for time, units in history)
    if limit.algorithm == "sliding_window":
        return sum(units for time, units in history if time > now - period) + cost <= limit.count
    opened = None
    for time in [*(time for time, _ in history), now]:
        opened = time if opened is None or time >= opened + period else opened
    return since(opened) + cost <= limit.count


LIMITS = st.lists(
    st.builds(RateLimit, st.integers(3, 7), per=st.sampled_from([20, 70]), algorithm=st.sampled_from(ALGORITHMS)),
    min_size=1,
    max_size=3,
)
GAPS = st.sampled_from([0, 0, 1, 5, 10, 20, 69])


@settings(max_examples=40)
@given(LIMITS, st.lists(st.tuples(GAPS, st.integers(1, 3)), min_size=8, max_size=25))
def test_decisions_and_waits_follow_the_definitions(make, limits, steps):
    limiter, history = make(limits), []
    with virtual_time() as clock:
        for gap, cost in steps:
            clock.sleep(gap)
            now, decision = Fraction(clock.now()), limiter.hit(cost=cost)
            waiter = now + Fraction(round(decision.retry_after * 1e6), 10**6)
            assert all(fits(limit, history, waiter, cost) for limit in limits)
            if decision:
                history.append((now, cost))
            else:
                assert not all(fits(limit, history, waiter - Fraction(1, 10**6), cost) for limit in limits)


@settings(max_examples=40)
@given(
    LIMITS, st.lists(st.tuples(GAPS, st.integers(1, 3), st.sampled_from([0, 0, 0, 1, 4, 30])), min_size=8, max_size=25)
)
def test_every_figure_is_the_same_as_in_memory(make, limits, steps):
    ledgers = make(limits)._storage, RateLimiter(limits)._storage
    with virtual_time() as clock:
        for gap, cost, ahead in steps:
            clock.sleep(gap)
            theirs, ours = (figures(storage.decide("k", cost, ahead, 0)) for storage in ledgers)
            assert theirs == ours

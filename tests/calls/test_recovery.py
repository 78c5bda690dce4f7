"""What calls do while their dependency is away: the automatic breaker, through threads and tasks alike."""

import asyncio

import httpx
import pytest

import seawall
from seawall import Breaker, Bulkhead, CircuitOpen, Consecutive, Dependency, Fallback, Retry
from seawall._calls.attempt import current_attempt
from seawall._drill.backend import SimulatedBackend
from seawall.events import BreakerChanged, Waited
from seawall.testing import faults, no_waiting, virtual_time
from tests.calls.conftest import HANG, After, end_of


def away(world, dependency, seconds, error=ConnectionRefusedError, **options):
    """A function whose dependency fails until that time."""
    return world.script(dependency, lambda: After(0.001, error) if world.now() < seconds else After(0.01), **options)


def opened(world, dependency, seconds=1, **options):
    """Such a function, after three failures have opened its breaker."""
    function = away(world, dependency, seconds, **options)
    with no_waiting():
        while dependency.stats().state == "closed":
            end_of(function)
    return function


def test_every_call_in_a_blip_succeeds_and_few_are_sent_into_it(world, heard):
    billing = Dependency("billing", timeout=1)
    function = away(world, billing, 1.5)
    assert world.together(function, 20, gap=0.05) == ["ok"] * 20
    assert sum(start < 1.5 for start in function.starts) < 12
    assert world.now() < 2.2
    assert "recovery" in {event.reason for event in heard(Waited)}
    assert (billing.stats().state, billing.stats().queued, billing.stats().in_flight) == ("closed", 0, 0)


@pytest.mark.parametrize("seed", range(5))
def test_the_calls_that_come_after_a_blip_are_served_behind_its_queue(seed):
    """The dependency has little capacity to spare, so the first calls of the blip are nearly out of time."""

    async def play():
        now = asyncio.get_running_loop().time
        backend, began = SimulatedBackend(capacity=100, call_time=0.05, clock=now), now()
        backend.plan_fault("blip", began + 1, began + 2)

        @Dependency("billing", timeout=0.5).protect(idempotent=True)
        async def ask():
            status = await backend.serve(now())
            httpx.Response(status, request=httpx.Request("GET", "http://billing")).raise_for_status()

        async def request(delay):
            await asyncio.sleep(delay)
            with seawall.deadline(2):
                await ask()

        return await asyncio.gather(*(request(n / 80) for n in range(4 * 80)), return_exceptions=True)

    with virtual_time(seed) as clock:
        failed = [n / 80 for n, error in enumerate(clock.run(play())) if error]
    assert [began for began in failed if began >= 2] == []
    assert len(failed) <= 2


def test_a_lone_call_keeps_its_last_attempt_for_the_end_of_a_restart(world):
    function = away(world, Dependency("billing", timeout=1), 2)
    assert function() == "ok"
    assert len(function.starts) == 3


def test_a_success_releases_the_last_attempt(world):
    function = world.script(Dependency("billing", timeout=1), ConnectionError, ConnectionError, "ok")
    assert world.together(function, 2, gap=0.5) == ["ok", "ok"]
    assert world.now() == 0.5


def test_waiting_never_adds_an_attempt(world):
    billing = Dependency("billing", timeout=1)
    function = away(world, billing, 999)
    assert isinstance(end_of(function), ConnectionRefusedError)
    assert isinstance(end_of(function), ConnectionRefusedError)
    assert billing.stats().attempts <= 6


def test_once_the_outage_is_old_calls_fail_at_once(world):
    function = away(world, Dependency("billing", timeout=1), 999)
    ends = world.together(function, 30, gap=0.01)
    assert {type(end) for end in ends} == {ConnectionRefusedError, CircuitOpen}
    assert world.now() == pytest.approx(4, abs=0.1)
    began = world.now()
    assert all(isinstance(end_of(function), ConnectionRefusedError | CircuitOpen) for _ in range(30))
    assert world.now() - began < 0.01


def test_a_waiting_call_keeps_to_its_deadline(world):
    function = opened(world, Dependency("billing", timeout=1), 999, idempotent=False)
    world.together(function, 1)
    began = world.now()
    with seawall.deadline(0.2):
        assert isinstance(end_of(function), CircuitOpen)
    assert world.now() - began <= 0.2


def test_writes_wait_unsent_and_only_the_probes_among_them_are_lost(world):
    billing = Dependency("billing", timeout=1)
    function = opened(world, billing, 1.2, idempotent=False)
    ends = world.together(function, 30, gap=0.01)
    assert ends.count("ok") >= 26
    assert billing.stats().attempts == billing.stats().calls


def test_stats_show_the_calls_that_wait(world):
    billing = Dependency("billing", timeout=1)
    function = opened(world, billing, idempotent=False)
    joins = [world.clock.spawn(end_of, function) for _ in range(3)]
    world.clock.sleep(0.1)
    stats = billing.stats()
    assert (stats.state, stats.queued, stats.waiting_for_recovery, stats.in_flight) == ("open", 3, 3, 0)
    assert len(stats.open_endpoints) == 1
    assert len([join() for join in joins]) == 3


@pytest.mark.parametrize("breaker", [Breaker(wait=0), Breaker(Consecutive(3)), Breaker(open_for=1)])
def test_these_breakers_never_wait(world, breaker):
    function = opened(world, Dependency("billing", timeout=1, breaker=breaker, retry=Retry(base=0.01)), 999)
    began = world.now()
    assert isinstance(end_of(function), CircuitOpen)
    assert world.now() == began


def test_wait_sets_how_long(world):
    function = away(world, Dependency("billing", timeout=1, breaker=Breaker(wait=20)), 12)
    assert world.together(function, 30, gap=0.1) == ["ok"] * 30


def test_wait_does_not_go_with_a_classic_breaker():
    with pytest.raises(ValueError, match="takes no wait="):
        Breaker(Consecutive(3), wait=2)


def test_a_call_with_a_fallback_does_not_wait(world):
    function = away(world, Dependency("billing", timeout=1), 999, fallback=Fallback(default="spare"))
    assert [function() for _ in range(10)] == ["spare"] * 10
    assert world.now() < 0.35


def test_a_fallback_with_no_stale_result_to_give_lets_the_call_wait(world):
    fallback = Fallback(stale_for=60, key=lambda: "key")
    assert away(world, Dependency("billing", timeout=1), 2, fallback=fallback)() == "ok"


def test_a_blocking_call_on_an_event_loops_thread_does_not_wait(clock):
    billing = Dependency("billing", timeout=1, retry=None)

    def refuse():
        raise ConnectionRefusedError

    async def handler():
        return [end_of(lambda: billing.call(refuse, idempotent=True, thread=False)) for _ in range(4)]

    assert isinstance(clock.run(handler())[-1], CircuitOpen)
    assert clock.now() == 0


def test_an_explicit_limit_holds_when_the_waiting_calls_are_let_go(world):
    function = opened(world, Dependency("billing", timeout=1, bulkhead=Bulkhead(limit=2)), 0.4)
    assert world.together(function, 10, gap=0.001) == ["ok"] * 10
    starts = [start for start in function.starts if start >= 0.4]
    assert all(later - earlier >= 0.0099 for earlier, later in zip(starts, starts[2:], strict=False))


def test_the_rate_limit_holds_when_the_waiting_calls_are_let_go(world):
    rate = seawall.RateLimit("10/second", burst=1)
    function = away(world, Dependency("billing", timeout=1, rate_limit=rate), 2)
    assert world.together(function, 15, gap=0.11) == ["ok"] * 15
    assert all(later - earlier >= 0.05 for earlier, later in zip(function.starts, function.starts[1:], strict=False))


def test_forcing_the_breaker_closed_ends_the_waiting(world):
    function = opened(world, Dependency("billing", timeout=1), 0.001 * 3 + 1e-4, idempotent=False)
    world.clock.sleep(0.01)
    override = seawall.override("billing", "closed", lasting=60, reason="it is back")
    assert function() == "ok"
    assert world.now() < 0.1
    override.lift()


def test_a_4xx_shows_that_the_dependency_is_back(world):
    billing = Dependency("billing", timeout=1, retry=None)
    function = world.script(billing, *[ConnectionError] * 3, httpx.Response(404))
    assert [end_of(function) for _ in range(4)][-1].status_code == 404
    assert billing.stats().state == "closed"


@pytest.mark.parametrize("status", [500, 503, 429])
def test_one_users_errors_among_others_successes_open_nothing(world, heard, status):
    billing = Dependency("billing", timeout=1, retry=None)
    function = world.script(billing, *["ok", *[httpx.Response(status)] * 8] * 10)
    world.together(function, 90, gap=0.01)
    assert heard(BreakerChanged) == []


def test_a_race_with_another_request_opens_nothing(world):
    billing = Dependency("billing", timeout=1)
    function = world.script(billing, httpx.Response(409, headers={"X-Should-Retry": "true"}))
    world.together(function, 10)
    assert billing.stats().state == "closed"


def test_a_cancelled_waiter_leaves_nothing_behind(clock):
    billing = Dependency("billing", timeout=1, retry=None)

    @billing.protect(idempotent=True)
    async def balance():
        if clock.now() < 0.2:
            raise ConnectionError
        return "ok"

    async def main():
        await asyncio.gather(*(balance() for _ in range(3)), return_exceptions=True)
        first, second = asyncio.create_task(balance()), asyncio.create_task(balance())
        await asyncio.sleep(0.01)
        first.cancel()
        return await second

    assert clock.run(main()) == "ok"
    assert clock.now() <= 0.51
    assert (billing.stats().queued, billing.stats().in_flight) == (0, 0)


def test_a_test_can_skip_the_waits(world):
    function = away(world, Dependency("billing", timeout=1), 999)
    with no_waiting():
        assert all(isinstance(end_of(function), ConnectionRefusedError) for _ in range(3))
    assert world.now() < 1


def test_scripted_faults_skip_the_waits_in_real_time(heard):
    billing = Dependency("billing", timeout=1, retry=Retry(base=0.001))
    with faults(billing, *["refuse"] * 4):
        ends = [end_of(lambda: billing.call(int, idempotent=True, thread=False)) for _ in range(2)]
    assert (type(ends[0]), ends[1], heard(Waited)) == (ConnectionRefusedError, 0, [])


def test_observe_only_counts_the_wait_and_later_the_refusal(world):
    billing = Dependency("billing", timeout=1, retry=None, observe_only=True)
    function = away(world, billing, 999)
    world.together(function, 5, gap=0.01)
    assert billing.stats().would_have == {"delay": 2}
    world.clock.sleep(5)
    world.together(function, 3, gap=0.01)
    assert billing.stats().would_have == {"delay": 2, "refuse": 2}
    assert len(function.starts) == 8


@pytest.mark.parametrize("is_back", [True, False])
def test_a_burst_long_after_the_last_failure_waits_for_one_probe(world, is_back):
    function = opened(world, Dependency("billing", timeout=1), 60 if is_back else 9999)
    world.clock.sleep(600)
    began = world.now()
    assert world.together(function, 15).count("ok") == (15 if is_back else 0)
    assert world.now() - began < 1


def in_an_old_outage(world, failure, **options):
    """A function that has failed so for 20 seconds, at the moment when a probe is due."""
    function = world.script(Dependency("billing", timeout=2), failure, **options)
    while not isinstance(end := end_of(function), CircuitOpen) or world.now() < 20:
        world.clock.sleep(0.1)
    world.clock.sleep(end.retry_after + 0.001)
    return function


@pytest.mark.parametrize("idempotent", [True, False])
@pytest.mark.parametrize(
    ("failure", "latency", "quiet"),
    [(ConnectionRefusedError, 0.05, 0), (ConnectionRefusedError, 1.5, 0), (HANG, 0.05, 0), (HANG, 1.5, 2)],
)
def test_a_burst_just_after_an_old_outage_waits_for_the_probe(world, failure, latency, quiet, idempotent):
    function = in_an_old_outage(world, failure, idempotent=idempotent)
    function.steps[:] = [After(latency)]
    world.clock.sleep(quiet)
    assert world.together(function, 10, gap=0.001) == ["ok"] * 10


@pytest.mark.parametrize(("failure", "longest"), [(After(0.01, ConnectionRefusedError), 0.01), (HANG, 0.25)])
def test_a_probe_that_fails_holds_the_other_calls_only_briefly(world, heard, failure, longest):
    function = in_an_old_outage(world, failure, idempotent=False)
    earlier = len(heard(Waited))
    refused = sum(isinstance(end, CircuitOpen) for end in world.together(function, 10))
    assert refused >= 8  # one may be an extra probe
    assert [event.seconds for event in heard(Waited)[earlier:]] == pytest.approx([longest] * refused, abs=0.001)


def test_a_burst_waits_for_the_probe_that_replaces_one_which_never_ended(clock):
    billing = Dependency("billing", timeout=1, retry=None)

    def balance():
        if billing.stats().failures < 3:
            raise ConnectionRefusedError
        clock.sleep(1000 if clock.now() < 100 else 0.5)
        return "ok"

    def call():
        return end_of(lambda: billing.call(balance, idempotent=False, thread=False))

    for _ in range(3):
        call()
    stuck = clock.spawn(call)
    clock.sleep(300)
    assert [join() for join in [clock.spawn(call) for _ in range(10)]] == ["ok"] * 10
    stuck()


def test_a_probe_that_keeps_its_slot_for_a_stream_lets_the_waiting_calls_go(clock):
    chat, streams = Dependency("chat", timeout=30), []

    @chat.protect(idempotent=True)
    async def open_stream():
        await asyncio.sleep(0.01)
        if chat.stats().failures < 3:
            raise ConnectionRefusedError
        streams.append(current_attempt().keep_slot())

    async def users():
        with no_waiting(), pytest.raises(ConnectionRefusedError):
            await open_stream()
        await asyncio.gather(*(open_stream() for _ in range(10)))

    clock.run(users())
    assert len(streams) == 10 and clock.now() < 2


@pytest.mark.parametrize("last_probe", ["fails", "is cancelled", "is refused for its host"])
def test_a_batch_that_comes_long_after_an_outage_waits_for_the_first_probe(last_probe):
    async def play():
        billing, now = Dependency("billing", timeout=1), asyncio.get_running_loop().time

        async def ask():
            await asyncio.sleep(0.1)
            if now() < 30:
                raise ConnectionRefusedError

        def endpoint(name):
            ask.__qualname__ = name
            return billing.protect(idempotent=False)(ask)

        balance, *others = map(endpoint, ["balance", "invoice", "refund"])
        for _ in range(3):
            await asyncio.gather(balance(), return_exceptions=True)
        await asyncio.sleep(10)
        if last_probe == "is refused for its host":
            await asyncio.gather(*(other() for other in others), return_exceptions=True)
        with pytest.raises((ConnectionRefusedError, TimeoutError, CircuitOpen)):
            await asyncio.wait_for(balance(), 0.05 if last_probe == "is cancelled" else 10)
        await asyncio.sleep(300)
        return await asyncio.gather(*(balance() for _ in range(40)), return_exceptions=True)

    with virtual_time() as clock:
        assert clock.run(play()) == [None] * 40

"""Each safety rule of the shedder by itself. A simulation passes without many of them, since another rule steps in."""

import pytest

from seawall._policies.shedding.adaptive_limit import CEILING, AdaptiveLimit
from seawall._policies.shedding.proxy_clock import ProxyClock
from seawall._policies.shedding.queue import WaitingRoom
from seawall._policies.shedding.queue_detector import QueueDetector
from seawall._policies.shedding.shadow import ShadowRequest, ShadowShedder
from seawall._policies.shedding.shedder import RequestTicket, Shed, Shedder

CLIMB = (0.1, 0.12, 0.15, 0.18)


def started(shedder, count, now=0.0):
    tickets = [RequestTicket(now, 1) for _ in range(count)]
    assert all(shedder.start(ticket, now) for ticket in tickets)
    return tickets


def limited(shedder):
    """Thirty requests time out, which turns the adaptive limit on."""
    for ticket in started(shedder, 30):
        shedder.finish(ticket, 1)
    assert shedder.adaptive.is_on
    return shedder


def test_a_newcomer_does_not_pass_those_who_wait():
    shedder = Shedder(Shed())
    shedder.join(RequestTicket(0, 1), 0)
    assert not shedder.start(RequestTicket(0, 1), 0)


def test_a_full_queue_is_overload_and_shortens_the_wait():
    shedder = Shedder(Shed(limit=1, queue=0))
    started(shedder, 1)
    assert shedder.join(ticket := RequestTicket(0, 1), 0) is ticket
    assert shedder.longest_wait(ticket, 0) == 0.1


def test_work_that_takes_no_slot_is_forgotten_when_it_ends():
    shedder = Shedder(Shed())
    stuck, uploading = started(shedder, 2)
    shedder.suspend(uploading)
    shedder.join(RequestTicket(3, 1), 3)
    assert shedder.running == {stuck}
    shedder.join(RequestTicket(5, 1), 5)
    assert (shedder.stuck, shedder.uploading) == ({stuck}, {uploading})
    for ticket in (stuck, uploading):
        shedder.finish(ticket, 6)
    assert not shedder.stuck and not shedder.uploading


def test_an_upload_that_has_arrived_counts_again():
    shedder = Shedder(Shed())
    (ticket,) = started(shedder, 1)
    shedder.suspend(ticket)
    shedder.resume(ticket)
    assert (shedder.running, shedder.uploading) == ({ticket}, set())


def test_stuck_work_and_uploads_are_bounded():
    shedder = Shedder(Shed())
    for ticket in started(shedder, CEILING):
        shedder.suspend(ticket)
    for ticket in started(shedder, CEILING):
        shedder.suspend(ticket)
    shedder.join(RequestTicket(9, 1), 9)
    assert (len(shedder.uploading), len(shedder.running), shedder.serve(9)) == (CEILING, CEILING, [])


@pytest.mark.parametrize(
    ("measured", "upload_seconds", "is_on"), [(True, 0, True), (False, 0, False), (True, 0.9, False)]
)
@pytest.mark.parametrize("rehearsed", [False, True])
def test_only_the_services_own_lateness_is_measured(measured, upload_seconds, is_on, rehearsed):
    shedder = Shedder(Shed())
    shadow_shedder, doubles = ShadowShedder(shedder), [ShadowRequest(RequestTicket(0, 1), print) for _ in range(30)]
    for shadow in doubles:
        shadow_shedder.arrive(shadow, 0)
    for shadow in doubles:
        shadow.measured, shadow.upload_seconds = measured, upload_seconds
        shadow_shedder.finish(shadow, 1, 1) if rehearsed else shedder.finish(shadow, 1, measured)
    assert shedder.adaptive.is_on == is_on


def test_a_request_is_left_the_time_that_slow_work_takes():
    shedder, ticket = limited(Shedder(Shed())), RequestTicket(1, 1)
    shedder.adaptive.base = 0.6
    assert max(shedder.longest_wait(ticket, 1), shedder.longest_backlog(ticket)) < 0.3


@pytest.mark.parametrize("full", [True, False])
@pytest.mark.parametrize("gives_up", [True, False])
def test_a_limit_stays_on_only_while_it_holds_somebody_back(full, gives_up):
    shedder = limited(Shedder(Shed()))
    started(shedder, shedder.limit if full else 0, now=4)
    (shedder.refused if gives_up else shedder.join)(RequestTicket(4, 1), 4)
    shedder.join(RequestTicket(7, 1), 7)
    assert shedder.adaptive.is_on == full


def test_overload_ends_with_a_silence_or_with_enough_admissions():
    room = WaitingRoom()
    for _ in range(1000):
        room.refused(1, 0)
    assert [room.is_overloaded(now) for now in (1, 3)] == [True, False]
    for _ in range(11):
        room.admitted(at_once=True)
    assert not room.is_overloaded(1)


@pytest.mark.parametrize(("refusals", "first"), [(0, "older"), (1, "newer")])
def test_the_queue_turns_round_only_under_overload(refusals, first):
    room = WaitingRoom()
    for waiter in ("older", "newer"):
        room.add(waiter, "normal")
    for _ in range(refusals):
        room.refused(1, 0)
    assert room.next(0) == first


def test_the_error_of_a_proxys_clock_is_the_shortest_wait_refused():
    proxy = ProxyClock()
    assert [proxy.corrected(claimed, 0.5, 1, now) for now, claimed in enumerate([31, 30, 32, 33])][-1] == 3


def alarms(latencies, queue_detector=None, *, usual=0.1, in_flight=100, meanwhile=10, step=0.01):
    queue_detector = queue_detector or QueueDetector()
    return any(
        queue_detector.shows(place * step, latency, usual, 1, in_flight, meanwhile)
        for place, latency in enumerate(latencies)
    )


@pytest.mark.parametrize(
    ("latencies", "given", "expected"),
    [
        pytest.param(CLIMB, {}, True, id="a climb"),
        pytest.param((0.1, 0.001, 0.12, 0.001, 0.15, 0.001, 0.18), {}, True, id="with trivial answers between"),
        pytest.param(CLIMB[:3], {}, False, id="too few rungs"),
        pytest.param((0.1, 0.12, 0.15, 0.05, 0.18), {}, False, id="a fall between"),
        pytest.param(CLIMB, {"step": -0.01}, False, id="slow requests that were overtaken"),
        pytest.param(CLIMB, {"meanwhile": 3}, False, id="too few completions"),
        pytest.param(CLIMB, {"usual": 0.17}, False, id="no slower than usual"),
        pytest.param(CLIMB, {"in_flight": 20}, False, id="a short queue"),
    ],
)
def test_what_shows_a_queue(latencies, given, expected):
    assert alarms(latencies, **given) == expected


@pytest.mark.parametrize(("latency", "is_false"), [(0.2, True), (0.9, False)])
def test_an_alarm_is_false_if_the_back_of_the_queue_comes_through_quickly(latency, is_false):
    assert alarms(CLIMB, queue_detector := QueueDetector())
    assert queue_detector.was_false_alarm(0.2, latency) == is_false


def test_the_limit_has_a_ceiling():
    limit = AdaptiveLimit()
    for place, latency in enumerate((0.05, *CLIMB)):
        limit.watch(place + latency, place, 1, False, 10**6, 10**5, 1)
    assert (limit.is_on, limit.limit) == (True, CEILING)


def test_one_hanging_endpoint_neither_limits_quick_ones_nor_passes_for_usual():
    limit = AdaptiveLimit()
    limit.watch(1, 0.875, 1, False, 30, 1, 1)
    for _ in range(30):
        limit.watch(1, 0, 1, True, 30, 1, 1)
    assert (limit.is_on, limit.base) == (False, 0.125)


def cut_for_timeouts():
    limit = AdaptiveLimit()
    while not limit.is_on:
        limit.watch(1, 0, 1, True, 0, 1, 1)
    return limit


def complete(limit, latency, start, seconds, rate=10):
    """Requests end at this rate, while others are refused."""
    for step in range(round(seconds * rate)):
        limit.held_back(now := start + step / rate, refused=True)
        if limit.is_on:
            limit.steer(now, now - latency, 1, latency >= 1, 0, 1)


@pytest.mark.parametrize(("latency", "stays_on"), [(0.9, False), (0.7, True)])
def test_a_cut_that_changes_nothing_lifts_the_limit_unless_an_earlier_one_helped(latency, stays_on):
    complete(limit := cut_for_timeouts(), latency, 2, 8)
    assert (limit.is_on, limit.base) == (stays_on, pytest.approx(latency))


def test_a_cut_is_not_judged_by_requests_from_before_it():
    complete(limit := cut_for_timeouts(), 9, 2, 4)
    assert (limit.is_on, limit.base) == (True, 0)


def test_a_limit_that_refuses_with_no_queue_behind_it_grows_quickly():
    limit = cut_for_timeouts()
    limit.limit, limit.base = 100, 0.7
    complete(limit, 0.7, 2, 1, rate=143)
    assert limit.limit == 130

"""The shedder alone, against modelled services. The timeout is 1 s unless a test says otherwise."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from seawall._policies.shedding.proxy_clock import ProxyClock
from seawall._policies.shedding.queue import PRIORITIES
from seawall._policies.shedding.shedder import RequestTicket, Shed, Shedder
from tests.server.simulation import Simulation, constant, exponential, mixed

SERVICES = {
    "five connections": (100, 5, constant(0.05)),
    "uneven work": (100, 5, exponential(0.05)),
    "forty threads": (200, 40, constant(0.2)),
    "low traffic": (10, 2, constant(0.2)),
    "slow work": (50, 20, constant(0.4)),
}


def llm(chance, now):
    return chance.uniform(5, 60)


@pytest.mark.parametrize("cancel", [True, False], ids=["reads", "writes"])
@pytest.mark.parametrize("times", [2, 5])
@pytest.mark.parametrize("service", SERVICES)
def test_goodput_holds_under_overload(service, times, cancel):
    capacity, workers, work = SERVICES[service]
    run = Simulation((3, capacity / 2), (20, times * capacity), work=work, workers=workers, cancel=cancel)
    assert run.goodput(13, 23) >= 0.9 * capacity
    assert run.share("late", 13) < 0.01 * (1 - run.share("refused", 13))


@pytest.mark.parametrize("cancel", [True, False], ids=["reads", "writes"])
@pytest.mark.parametrize("warm_up", [0, 3])
@pytest.mark.parametrize("seed", range(3))
def test_goodput_holds_in_the_first_five_seconds(seed, warm_up, cancel):
    run = Simulation((warm_up, 15 * warm_up), (5, 500), work=constant(0.05), workers=5, cancel=cancel, seed=seed)
    assert run.goodput(warm_up, warm_up + 5) >= 90


@pytest.mark.parametrize("seed", range(3))
def test_timeouts_are_not_taken_for_the_works_own_latency(seed):
    assert Simulation((20, 250), work=constant(0.4), workers=20, seed=seed).goodput(10, 20) >= 45


HEALTHY = {
    "80% load": ([(60, 80)], {"work": constant(0.05), "workers": 5}),
    "80% load of uneven work": ([(60, 80)], {"work": exponential(0.05), "workers": 5}),
    "mixed endpoints": ([(20, 200)], {"work": mixed}),
    "mixed endpoints at 80% load": ([(10, 378)], {"work": mixed, "workers": 40}),
    "a burst on a cold service": ([(0, 200), (5, 20)], {"work": exponential(0.1)}),
    "a burst that queues": ([(5, 20), (0.2, 1000), (5, 20)], {"work": constant(0.05), "workers": 5, "timeout": 3}),
    "bursts of slow calls": ([(5, 20), (0, 200), (2, 20), (0, 200), (5, 20)], {"work": constant(0.7)}),
    "calls of 5 to 60 s": ([(900, 2)], {"work": llm, "timeout": 65}),
    "ten times as many of those": ([(300, 1), (300, 10)], {"work": llm, "timeout": 90}),
    "a dependency turns slow": ([(20, 100)], {"work": lambda chance, now: 0.05 if now < 5 else 0.6}),
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("traffic", HEALTHY)
def test_healthy_traffic_is_not_refused(traffic, seed):
    phases, service = HEALTHY[traffic]
    assert Simulation(*phases, seed=seed, **service).share("refused") < 0.001


def test_the_limit_is_lifted_when_the_load_has_passed():
    run = Simulation((10, 500), (15, 50), work=constant(0.05), workers=5)
    assert run.share("refused", 11) == 0
    assert not run.shedder.adaptive.is_on


@pytest.mark.parametrize("cancel", [True, False], ids=["reads", "writes"])
@pytest.mark.parametrize(("fault", "workers"), [(0.5, 5), (5, 10_000)], ids=["a tenth of the capacity", "a hang"])
def test_service_resumes_soon_after_a_fault(fault, workers, cancel):
    run = Simulation((25, 80), work=lambda _, now: fault if 5 < now < 15 else 0.05, workers=workers, cancel=cancel)
    assert run.share("ok", 18) > 0.99


def test_the_lowest_priorities_go_first():
    run = Simulation((15, 300), work=constant(0.05), workers=5, priorities=PRIORITIES)
    low, normal, high, critical = (run.share("ok", 3, 14, priority) for priority in PRIORITIES)
    assert critical > 0.99
    assert high > 0.2 > 0.02 > max(normal, low)


def test_a_full_queue_makes_room_for_a_higher_priority():
    shedder = Shedder(Shed(limit=1, queue=1))
    running, low, second_low, high = (RequestTicket(0, 1, priority) for priority in ("normal", "low", "low", "high"))
    assert shedder.start(running, 0)
    assert [shedder.join(ticket, 0) for ticket in (low, second_low, high)] == [None, second_low, low]
    assert shedder.finish(running, 0.1) == [high]


def test_stuck_work_cannot_fill_an_adaptive_limit_for_good():
    shedder = Simulation((5, 500), work=constant(0.05), workers=5).shedder
    while shedder.start(RequestTicket(6, 1), 6):
        pass
    assert shedder.running
    shedder.join(latecomer := RequestTicket(11, 1), 11)
    assert shedder.serve(11) == [latecomer]


def test_a_proxys_wrong_clock_is_learned_and_unlearned():
    proxy = ProxyClock()
    assert [proxy.corrected(30, 0.5, 1, now) for now in range(4)] == [30, 30, 30, 0]
    assert [proxy.corrected(claimed, 0.5, 1, 4) for claimed in (30.25, 0, 0.75)] == [0.25, 0, 0.75]


def test_a_real_backlog_is_not_taken_for_a_wrong_clock():
    proxy, waits = ProxyClock(), [0.75, 0.625, 0.375] * 10
    assert [proxy.corrected(claimed, 0.5, 1, now / 2) for now, claimed in enumerate(waits)] == waits


@given(
    st.sampled_from([Shed(), Shed(limit=2, queue=3), Shed(limit=1, queue=0)]),
    st.lists(st.tuples(st.sampled_from("aaffw"), st.floats(0, 2), st.sampled_from(PRIORITIES)), max_size=150),
)
def test_no_slot_is_lost_or_given_twice(settings, steps):
    shedder, now, running, waiting = Shedder(settings), 0.0, [], []

    def seat(served):
        for ticket in served or ():
            waiting.remove(ticket)
            running.append(ticket)

    for action, pause, priority in steps:
        now += pause
        if action == "a" and shedder.start(ticket := RequestTicket(now, 1, priority), now):
            running.append(ticket)
        elif action == "a":
            waiting.append(ticket)
            if loser := shedder.join(ticket, now):
                waiting.remove(loser)
            seat(shedder.serve(now))
        elif action == "f" and running:
            seat(shedder.finish(running.pop(0), now))
        elif action == "w" and waiting:
            ticket = waiting.pop()
            assert shedder.withdraw(ticket)
            shedder.refused(ticket, now)
        assert shedder.running | shedder.stuck == set(running)
        assert shedder.waiting.size == len(waiting)
        assert not waiting or len(shedder.running) >= shedder.limit
        assert settings.limit == "auto" or (len(running) <= settings.limit and len(waiting) <= settings.queue)

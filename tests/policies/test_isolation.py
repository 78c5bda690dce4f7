"""The rules that keep workers for healthy routes, and the bounds on their tables."""

import tracemalloc

from hypothesis import given
from hypothesis import strategies as st

from seawall._policies.isolation import workers
from seawall._policies.isolation.history import IsolationHistory
from seawall._policies.isolation.hung_routes import HungRoutes
from seawall._policies.isolation.workers import Load, PauseBudget, RequestOutcome, RunningRequest, WorkerDecision
from seawall._policies.shedding.queue import WaitingRoom
from seawall._policies.shedding.tenants import Tenants

T = 3.0
TIMED_OUT = RequestOutcome(T, 504)


def serve(history, path, ending=None, now=0.0):
    work = workers.begin(history, *history.request_keys("GET", path), T, now)
    if ending is not None:
        workers.learn(history, work, ending, T, now)
    return work


def history_after(*paths, ending=TIMED_OUT):
    history = IsolationHistory(b"salt")
    for path in paths:
        serve(history, path, ending)
    return history


def test_one_path_that_keeps_timing_out_is_blamed_alone_and_forgotten_later():
    history = history_after(*["/rows/1"] * 3)
    assert serve(history, "/rows/1").is_failing and not serve(history, "/rows/2").is_failing
    assert not serve(history, "/rows/1", now=2 * T).is_failing


def test_a_route_is_blamed_once_its_paths_take_turns_and_is_cleared_by_successes():
    history = history_after("/rows/1", "/rows/2", "/rows/3")
    assert serve(history, "/rows/4").is_failing and not serve(history, "/about").is_failing
    for _ in range(6):
        serve(history, "/rows/4", RequestOutcome(0.01, 200))
    assert not serve(history, "/rows/4").is_failing


def test_a_dependency_is_blamed_once_routes_take_turns_or_fall_back():
    def is_failing(*paths, **ending):
        return history_after(*paths, ending=RequestOutcome(1, timed_out=[7], **ending)).get(7, 0).is_failing

    assert not is_failing("/a", "/a", "/a", status=504)
    assert is_failing("/a", "/b", "/a", status=504) and is_failing("/a", "/a", "/a", status=200, fell_back=True)


def test_quick_errors_and_quick_successes_leave_the_table_empty():
    for status in (200, 404, 500):
        assert history_after(*["/a"] * 9, ending=RequestOutcome(0.01, status)).is_empty(0)


def test_a_route_that_is_slow_by_nature_is_not_stuck_at_its_usual_time():
    assert serve(history_after("/report", ending=RequestOutcome(2, 200)), "/report").stuck_at == 3


works = st.builds(RunningRequest, st.just(0.0), st.sampled_from([0.0, 0.5, 9.0]), st.integers(1, 3), st.integers(1, 3))


@given(st.integers(1, 8), st.lists(works, max_size=7), works)
def test_only_failing_work_is_refused_before_the_last_worker_and_nothing_while_none_is_stuck(size, others, work):
    others = others[: size - 1]
    load = Load(size, len(others), others)
    step = workers.decide(work, load, now=1.0)
    if not work.is_failing and (len(others) < size - 1 or all(other.route != work.route for other in others)):
        assert step is WorkerDecision.RUN
    assert step is not WorkerDecision.REFUSE or load.stuck(1.0) >= size // 2 > 0
    if work.is_failing and 2 * load.stuck(1.0) >= size:
        assert step is WorkerDecision.REFUSE


def test_needless_pauses_take_a_fiftieth_of_the_time():
    budget, paused = PauseBudget(), 0.0
    for tenth in range(10_000):
        if budget.allows(0, T, tenth / 10):
            budget.charge(0.05, T, tenth / 10)
            paused += 0.05
    assert 19 < paused < 21


def test_a_route_is_hung_only_if_another_is_answered_quickly_meanwhile():
    def is_hung(quick_path):
        routes = HungRoutes()
        routes.succeeded("GET", quick_path, 1, T, 1.1)
        return [routes.was_late("GET", f"/reports/{n}", 0, T, T) for n in range(4)][-1]

    assert is_hung("/orders") and not is_hung("/reports/9")


@given(st.lists(st.tuples(st.sampled_from("anrd"), st.integers(0, 3))))
def test_the_fair_queue_loses_and_repeats_no_waiter(steps):
    room, waiting = WaitingRoom(), {}
    for number, (step, tenant) in enumerate(steps):
        if step == "a":
            room.add(number, "normal", tenant)
            waiting[number] = tenant
        elif step == "n" and waiting:
            del waiting[room.next(0)]
        elif step == "r" and waiting:
            waiter, tenant = waiting.popitem()
            assert room.remove(waiter, "normal", tenant)
        elif step == "d" and (displaced := room.displace_for("normal", tenant)) is not None:
            assert waiting.pop(displaced) != tenant
        assert room.size == len(waiting)


def test_memory_is_flat_however_many_paths_and_tenants_there_are():
    history, routes, tenants = IsolationHistory(b"salt"), HungRoutes(), Tenants()

    def flood(numbers):
        for number in numbers:
            tenants.arrive(number)
            if number % 60 == 0:
                path = "/" + "".join(chr(97 + int(digit)) for digit in str(number))
                serve(history, path, TIMED_OUT)
                routes.succeeded("GET", "/", 1, T, 1)
                routes.was_late("GET", path, 0, T, T)
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert flood(range(22_000)) * 1.1 > flood(range(22_000, 44_000))
    finally:
        tracemalloc.stop()

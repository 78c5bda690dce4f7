import asyncio
import contextlib
import contextvars
import logging
import sys
import threading
import time

import httpx2
import pytest
import sqlalchemy as sa
from sqlalchemy.ext.asyncio import AsyncSession
from sqlalchemy.orm import Session

import seawall
from seawall.durable import GiveUp, InvalidMessage, Saga, SagaError, StepFailed, hooks
from seawall.durable.sagas import _machine, _runner, attempts
from seawall.durable.sagas.events import SagaEnded, SagaStepEnded
from tests.durable.sagas.support import DOWN, NO, SHUT, Calls, finish, start
from tests.durable.support import effect, effects_in, of_type, on_servers, on_sqlite, record


def answer(status):
    request = httpx2.Request("POST", "http://billing.invalid/")
    return httpx2.HTTPStatusError("no", request=request, response=httpx2.Response(status, request=request))


def refusal_for(cause, **options):
    def step(context):
        try:
            raise cause
        except Exception:
            raise StepFailed("no", **options) from None

    return step


def wrapped(cause, link="__cause__"):
    """As an SDK raises its own error in place of its HTTP client's."""
    error = RuntimeError("the payment failed")
    setattr(error, link, cause)
    return error


def refusal_after_a_second_call(first, second):
    def step(context):
        try:
            raise first
        except Exception:
            try:
                raise second
            except Exception as error:
                raise StepFailed("no") from error

    return step


def refusal_after_a_full_pool(context):
    def request():
        try:
            raise TimeoutError
        except TimeoutError:
            raise httpx2.PoolTimeout("the pool is full") from None

    try:
        request()
    except httpx2.PoolTimeout as error:
        raise StepFailed("no") from error


def refusal_after_a_failure_that_only_its_dependency_knows(context):
    billing = seawall.Dependency("billing", timeout=30, transient=KeyError)
    try:
        billing.call(lambda: {}["slow"], idempotent=False, thread=False)
    except KeyError as error:
        raise StepFailed("no") from error


def refusal_after_a_timeout_and_a_refused_connection(context):
    errors = [ConnectionRefusedError(), TimeoutError()]

    @seawall.Dependency("billing", retry=seawall.Retry(attempts=2, base=0.001)).protect(idempotent=True)
    def charge():
        raise errors.pop()

    try:
        charge()
    except ConnectionRefusedError as error:
        raise StepFailed("no") from error


def test_steps_run_in_order_and_see_earlier_results(store, emitted):
    calls = Calls()
    saga = finish(store, calls.saga(a=[lambda context: context.input.clear()]), {"order": "é7"})
    assert (saga.state, saga.reason, saga.results) == ("completed", None, {"a": "A", "b": "B", "c": "C"})
    assert (calls.contexts[2].input, calls.contexts[2].results) == ({"order": "é7"}, {"a": "A", "b": "B"})
    assert [event.step for event in of_type(emitted, SagaStepEnded)] == calls == ["a", "b", "c"]
    assert [(event.id, event.state) for event in of_type(emitted, SagaEnded)] == [(saga.id, "completed")]
    assert (store.status().backlog, store.status().sagas) == (0, ())


@on_sqlite
@pytest.mark.parametrize(
    ("scripts", "expected", "state"),
    [
        ({"c": [NO]}, "a b c undo_b undo_a", "compensated"),
        ({"b": [DOWN]}, "a b b c", "completed"),
        ({"b": [DOWN, DOWN]}, "a b b undo_b undo_a", "compensated"),
        ({"b": [DOWN, NO]}, "a b b undo_b undo_a", "compensated"),
        ({"b": [GiveUp("hopeless")]}, "a b undo_b undo_a", "compensated"),
        ({"b": [NO], "undo_a": [DOWN]}, "a b undo_a undo_a", "compensated"),
        ({"c": [NO], "undo_b": [DOWN, DOWN]}, "a b c undo_b undo_b", "stuck"),
        ({"b": [seawall.CircuitOpen(retry_after=0.01), DOWN]}, "a b b b c", "completed"),
        ({"pivot": "b", "b": [NO]}, "a b undo_a", "compensated"),
        ({"pivot": "b", "b": [DOWN, DOWN]}, "a b b", "stuck"),
        ({"pivot": "b", "c": [NO]}, "a b c", "stuck"),
        ({"pivot": "b", "b": [DOWN, NO]}, "a b b", "stuck"),
        ({"pivot": "b", "b": [DOWN, StepFailed("no", final=True)]}, "a b b undo_a", "compensated"),
        ({"b": [refusal_for(httpx2.ReadTimeout("slow"))] * 2}, "a b b undo_b undo_a", "compensated"),
        ({"b": [refusal_for(answer(500))]}, "a b b c", "completed"),
        ({"b": [refusal_for(answer(402))]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(TimeoutError())]}, "a b b c", "completed"),
        ({"b": [refusal_for(TimeoutError(), final=True)]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(ConnectionRefusedError())]}, "a b undo_a", "compensated"),
        ({"pivot": "b", "b": [refusal_for(ConnectionRefusedError())]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(ConnectionResetError())]}, "a b b c", "completed"),
        ({"b": [refusal_after_a_timeout_and_a_refused_connection]}, "a b b c", "completed"),
        ({"b": [refusal_for(wrapped(TimeoutError()))]}, "a b b c", "completed"),
        ({"b": [refusal_for(wrapped(answer(502), "__context__"))]}, "a b b c", "completed"),
        ({"b": [refusal_for(RuntimeError(TimeoutError()))]}, "a b b c", "completed"),
        ({"b": [refusal_after_a_second_call(TimeoutError(), ConnectionRefusedError())]}, "a b b c", "completed"),
        ({"b": [refusal_after_a_second_call(answer(502), answer(429))]}, "a b b c", "completed"),
        ({"b": [refusal_after_a_second_call(answer(401), answer(402))]}, "a b undo_a", "compensated"),
        ({"b": [refusal_after_a_full_pool]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(wrapped(answer(402)))]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(wrapped(ConnectionRefusedError()))]}, "a b undo_a", "compensated"),
        ({"b": [refusal_for(ExceptionGroup("tasks", [answer(402), TimeoutError()]))]}, "a b b c", "completed"),
        ({"b": [refusal_for(ExceptionGroup("tasks", [answer(402)]))]}, "a b undo_a", "compensated"),
        ({"b": [refusal_after_a_failure_that_only_its_dependency_knows]}, "a b b c", "completed"),
        ({"b": [refusal_for(KeyError("no such card"))]}, "a b undo_a", "compensated"),
        ({"b": [lambda context: sys.exit()] * 2}, "a b b undo_b undo_a", "compensated"),
        ({"b": [StepFailed("\x00\ud800")]}, "a b undo_a", "compensated"),
    ],
)
def test_what_each_failure_leads_to(store, scripts, expected, state):
    calls = Calls()
    assert finish(store, calls.saga(**scripts)).state == state
    assert calls == expected.split()


def test_keys_stay_the_same_across_attempts_and_an_undo_knows_its_steps(store):
    calls = Calls()
    finish(store, calls.saga(b=[DOWN, DOWN]))
    a, first, second, undo, _ = calls.contexts
    assert first.idempotency_key == second.idempotency_key == undo.forward_key
    assert len({a.idempotency_key, first.idempotency_key, undo.idempotency_key}) == 3
    assert (first.attempt, second.attempt, first.forward_key, undo.results) == (1, 2, None, {"a": "A"})


def test_an_id_that_differs_by_a_trailing_space_is_never_taken_for_a_repeat(store):
    saga = store.register(Calls().saga())
    start(store, saga, 1, id="abc")
    if store.engine.name in ("mysql", "mariadb"):
        with pytest.raises(SagaError, match="trailing spaces"):
            start(store, saga, 1, id="abc ")
    else:
        assert start(store, saga, 1, id="abc ") == "abc " and store.sagas.count() == 2


def test_it_starts_only_with_its_transaction_and_once_for_an_id(store):
    saga = store.register((calls := Calls()).saga())
    with Session(store.engine) as tx:
        lost = store.start(tx, saga)
        tx.rollback()
    assert [start(store, saga, 1, id=id) for id in ("abc", "abc", "ABC")] == ["abc", "abc", "ABC"]
    with pytest.raises(SagaError, match="another name or input"):
        start(store, saga, 2, id="abc")
    assert store.status().backlog == 2
    store.drain()
    assert calls.count("a") == 2
    with pytest.raises(SagaError, match="no saga"):
        store.saga(lost)


@on_servers
def test_it_starts_on_a_plain_cursor(store):
    saga = store.register((calls := Calls()).saga())
    with contextlib.closing(store.engine.raw_connection()) as connection:
        for _ in range(2):
            for write in store.sagas.starting(saga, "100%", id="once").writes:
                connection.cursor().execute(*write.for_cursor(store._database.dialect))
        connection.commit()
    store.drain()
    assert (store.saga("once").state, store.saga("once").input, calls) == ("completed", "100%", ["a", "b", "c"])


async def test_async_steps_and_a_caller_that_waits(store):
    gate = asyncio.Event()

    async def write(context):
        await gate.wait()
        await context.tx.execute(effect("written"))

    saga = store.register(Saga("one").step("write", write, undo=None, local=True))
    async with store.worker():
        async with AsyncSession(store.async_engine) as tx, tx.begin():
            id = await store.astart(tx, saga)
        with seawall.deadline(2), seawall.deadline(0.05):
            assert (await asyncio.to_thread(store.saga, id, wait=600)).state == "running"
        gate.set()
        assert (await store.asaga(id, wait=60)).state == "completed"
    assert effects_in(store) == ["written"]


def test_a_local_step_commits_with_its_progress_and_a_failed_one_is_not_undone(store):
    def writes(what, error=None):
        def step(context):
            context.tx.execute(effect(what))
            store.publish(context.tx, "said", f"message of {what}")
            if error:
                raise error

        return step

    store.handler("said", name="listener")(record)
    saga = Saga("local").step("a", writes("a"), undo=writes("undo a"), local=True)
    saga.step("b", writes("b", DOWN), undo=writes("undo b"), local=True, attempts=2, backoff=0.01)
    assert finish(store, saga).state == "compensated"
    assert sorted(effects_in(store)) == ["a", "message of a", "message of undo a", "undo a"]


def test_a_local_step_that_outlives_its_timeout_commits_nothing(store):
    go_on, ended = threading.Event(), threading.Event()

    def slow(context):
        try:
            go_on.wait(60)
            context.tx.execute(effect("late"))
        finally:
            ended.set()

    saga = finish(store, Saga("slow").step("a", slow, undo=None, local=True, timeout=0.05, attempts=1))
    go_on.set()
    assert ended.wait(30) and saga.state == "compensated" and "did not end within" in saga.reason
    assert effects_in(store) == []


@on_sqlite
def test_a_step_that_hangs_is_cancelled_and_undone(store, patient_undos):
    calls, left = Calls(), []

    async def hang(context):
        left.append(seawall.time_left())
        await asyncio.sleep(600)

    saga = finish(store, Saga("hang").step("a", hang, undo=calls.step("undo"), timeout=0.05, attempts=1))
    assert (saga.state, calls) == ("compensated", ["undo"]) and left[0] <= 0.05


@on_sqlite
@pytest.mark.parametrize("result", [{1, 2}, "x" * 70_000, float("nan")], ids=["set", "large", "nan"])
def test_a_step_whose_result_cannot_be_kept_is_undone(store, result):
    saga = finish(store, Saga("odd").step("a", lambda context: result, undo=(calls := Calls()).step("undo")))
    assert (saga.state, calls) == ("compensated", ["undo"]) and "cannot be kept" in saga.reason


def test_the_deadline_cuts_a_backoff_short_and_spares_the_undos(store):
    calls = Calls()
    saga = Saga("late", deadline=0.4).step(
        "a", calls.step("a", seawall.CircuitOpen(retry_after=600)), undo=calls.step("undo")
    )
    ended = finish(store, saga)
    assert (ended.state, ended.reason) == ("compensated", "its deadline passed")
    assert calls in (["a", "undo"], [])  # a busy machine may not get to it in time


@on_sqlite
@pytest.mark.parametrize("scripts", [{"b": [NO], "undo_a": [SHUT] * 9}, {"pivot": "a", "a": [SHUT] * 9}])
def test_a_circuit_that_stays_open_leaves_the_saga_stuck(store, monkeypatch, scripts):
    monkeypatch.setattr(_machine, "_POSTPONED_FOR_AN_ATTEMPT", 0)
    monkeypatch.setattr(_runner, "_POSTPONEMENT", seawall.Retry(base=0.01))
    saga = finish(store, Calls().saga(**scripts))
    assert (saga.state, [entry.kind for entry in saga.history[-4:]]) == ("stuck", ["postponed", "failed"] * 2)


@on_sqlite
def test_past_the_pivot_the_deadline_has_no_say(store, monkeypatch):
    now = _runner._Run._now
    an_hour_passes = lambda context: monkeypatch.setattr(_runner._Run, "_now", lambda run: now(run) + 3_600_000)  # noqa: E731
    assert finish(store, Calls().saga(deadline=600, pivot="a", a=[an_hour_passes], b=[DOWN])).state == "completed"


@on_sqlite
def test_context_follows_the_saga_through_every_step_and_retry(store, monkeypatch):
    trace, seen = contextvars.ContextVar("trace", default=None), []

    @contextlib.contextmanager
    def restore(subscription, message):
        trace.set(message.headers["traceparent"])
        yield

    monkeypatch.setattr(hooks, "on_publish", [lambda headers: headers.update(traceparent="t-1")])
    monkeypatch.setattr(hooks, "around_delivery", [restore])
    monkeypatch.setattr(attempts, "around_step", [lambda step: contextlib.nullcontext(seen.append(trace.get()))])
    saga = finish(store, (calls := Calls()).saga(b=[DOWN, NO], undo_a=[DOWN, DOWN]))
    store.sagas.retry(saga.id)
    store.drain()
    assert seen == ["t-1"] * len(calls) and store.saga(saga.id).state == "compensated"


async def test_two_workers_run_each_step_once(new_store, monkeypatch):
    monkeypatch.setattr(_runner, "_RUN_SECONDS", 0)  # so that sagas change hands between steps
    calls, stores = Calls(), [new_store(), new_store()]
    sagas = [store.register(calls.saga()) for store in stores]
    with stores[0].engine.begin() as tx:
        ids = [stores[0].start(tx, sagas[0]) for _ in range(30)]
    await asyncio.gather(*(store.worker().run(drain=True) for store in stores))
    assert stores[0].sagas.count(state="completed") == 30
    assert sorted((context.saga_id, context.step) for context in calls.contexts) == [
        (id, step) for id in sorted(ids) for step in "abc"
    ]


def test_only_ended_sagas_are_purged(new_store):
    store = new_store(keep_sagas=0.001)
    saga = store.register(Calls().saga(pivot="a", b=[NO]))
    ids = []
    for _ in range(2):
        ids.append(start(store, saga))
        store.drain()
    time.sleep(0.02)
    assert (new_store()._purge_sagas(), store._purge_sagas(), store.sagas.ids()) == (0, 1, ids[:1])


@on_sqlite
def test_a_saga_stored_by_the_first_release_goes_on(store):
    store.register((calls := Calls()).saga())
    plan = ",".join(f'{{"name":"{name}","attempts":2,"undo_attempts":2}}' for name in "abc")
    history = (
        '{"kind":"done","at":1,"step":"a","result":7},{"kind":"postponed","at":2,"step":"b","detail":"x","times":3},'
        '{"kind":"cancelled","at":3,"by_hand":true},{"kind":"gave_up","at":4,"step":"b","undo":true}'
    )
    with store.engine.begin() as tx:
        columns = "id, name, version, nonce, input, plan, history, state, revision, message_id, started_at"
        row = f"'old', 'trip', 1, 'n', '{{}}', '[{plan}]', '[{history}]', 'stuck', 4, 'm', 0"
        tx.exec_driver_sql(f"INSERT INTO seawall_sagas ({columns}) VALUES ({row})")
    store.sagas.retry("old")
    store.drain()
    assert [(context.idempotency_key, context.results) for context in calls.contexts] == [
        ("n:b:undo", {"a": 7}),
        ("n:a:undo", {"a": 7}),
    ]


@on_sqlite
def test_misuse_is_refused_with_the_reason(store):
    def step(context):
        yield

    for make, reason in [
        (lambda: Saga("a b"), "ASCII letters"),
        (lambda: Saga("a", version=0), "version"),
        (lambda: Saga("a", deadline=float("nan")), "deadline"),
        (lambda: Saga("a").step("b", print), "undo"),
        (lambda: Saga("a").step("b", step, undo=None), "generator"),
        (lambda: Saga("a").step("b", repr, undo=lambda: None), "one argument"),
        (lambda: Saga("a").step("b", repr, undo=None, timeout=0), "timeout"),
        (lambda: Saga("a").step("b", repr, undo=None).step("b", repr, undo=None), "already"),
        (lambda: Saga("a").step("b", repr, undo=None, pivot=True).step("c", repr, undo=repr), "after the pivot"),
        (lambda: store.register(Saga("a")), "no steps"),
        (lambda: start(store, Calls().saga()), "not registered"),
        (lambda: store.register(Calls().saga()).step("d", repr, undo=None), "in use"),
        (lambda: store.register(Calls().saga()), "registered already"),
    ]:
        with pytest.raises((TypeError, ValueError), match=reason):
            make()
    with store.engine.begin() as tx:
        with pytest.raises(InvalidMessage, match="JSON"):
            store.start(tx, store.register(Calls().saga(version=2)), {"at": object()})
        assert tx.scalar(sa.text("SELECT count(*) FROM seawall_sagas")) == 0


@pytest.mark.parametrize("is_connected", [False, True])
def test_a_local_step_that_fails_while_its_task_uses_tx_leaves_nothing_open(store, is_connected):
    seen, tasks = [], []

    async def refuse():
        raise NO

    async def keep_writing(tx):
        while True:
            await tx.execute(effect("stray"))

    async def book(step):
        if is_connected:
            await step.tx.execute(effect("booked"))
        tasks.append(asyncio.create_task(keep_writing(step.tx)))
        await asyncio.gather(*tasks, refuse())

    async def undo(step):
        seen.append((tasks[0].cancelled(), store.async_engine.pool.checkedout()))

    saga = Saga("order").step("charge", lambda step: None, undo=undo).step("book", book, undo=None, local=True)
    saga = finish(store, saga)
    assert (saga.reason, seen, effects_in(store)) == ("book was refused: no", [(True, 0)], [])


def test_a_local_step_that_returns_while_its_task_uses_tx_fails_and_leaves_nothing_open(store):
    seen, tasks = [], []

    async def book(step):
        seen.append(store.async_engine.pool.checkedout())
        if step.attempt == 1:
            tasks.append(asyncio.create_task(step.tx.execute(effect("stray"))))
            await asyncio.sleep(0)

    saga = finish(store, Saga("order").step("book", book, undo=None, local=True, backoff=0.001))
    assert (saga.state, seen, effects_in(store)) == ("completed", [0, 0], [])


@pytest.mark.parametrize("is_async", [False, True])
def test_a_local_step_whose_commit_hook_fails_is_done_and_the_error_is_reported(store, emitted, is_async):
    def book(tx):
        tx.execute(effect("booked"))
        sa.event.listen(tx, "after_commit", lambda session: {}["mail"])
        return {"seats": (1, 2)}

    async def book_async(step):
        return await step.tx.run_sync(book)

    function = book_async if is_async else lambda step: book(step.tx)
    saga = finish(store, Saga("order").step("book", function, undo=None, local=True))
    assert (saga.state, effects_in(store)) == ("completed", ["booked"])
    [ended] = of_type(emitted, SagaStepEnded)
    assert (ended.outcome, ended.level) == ("done", logging.WARNING) and "KeyError: 'mail'" in ended.error
    assert [event.state for event in of_type(emitted, SagaEnded)] == ["completed"]

"""What reaches the broker, read from Redis itself."""

import asyncio
import json
import signal
from datetime import UTC, datetime

import celery.app.task
import pytest
import redis
import sqlalchemy as sa
from celery import Celery
from celery.exceptions import Ignore, Reject

import seawall
from seawall.celery import Outbox, Task
from seawall.durable import InvalidMessage, Store
from seawall.testing import virtual_time
from tests.support.processes import wait_until
from tests.support.redis_server import redis_server

MONEY = {"exchange": "", "routing_key": "money"}


@pytest.fixture
def server(tmp_path):
    with redis_server(tmp_path) as server:
        yield server


@pytest.fixture
def store(tmp_path):
    store = Store(f"sqlite:///{tmp_path}/shop.db")
    store.migrate()
    yield store
    store.close()


def plus(a, b):
    return a + b


def make_app(url="memory://", **settings):
    app = Celery("shop", broker=url, task_cls=Task, set_as_current=False, **settings)
    return app, app.task(name="add", shared=False)(plus)


def queued(server, queue="celery"):
    with redis.Redis.from_url(server.url) as client:
        return [json.loads(each)["headers"] for each in reversed(client.lrange(queue, 0, -1))]


async def test_options_and_key_order_are_kept(server, store):
    app, add = make_app(server.url)
    tasks = Outbox(app, store)
    async with store.async_engine.begin() as tx:
        ids = [(await tasks.asend(tx, add.s(number, 1), key="k")).id for number in range(20)]
        await tasks.asend(tx, add.s(1, 1).set(queue="money", countdown=600))
        await tasks.asend(tx, app.signature("somebody.elses", [1]).set(queue="theirs"))
    await store.worker().run(drain=True)
    await store.aclose()
    assert [each["id"] for each in queued(server)] == ids
    [later], [theirs] = queued(server, "money"), queued(server, "theirs")
    assert 500 < (datetime.fromisoformat(later["eta"]) - datetime.now(UTC)).total_seconds() <= 600
    assert theirs["task"] == "somebody.elses"


@pytest.mark.parametrize("fault", ["killed", "frozen"])
async def test_an_outage_uses_no_attempt_and_resends_keep_the_id(server, store, fault, caplog):
    app, add = make_app(server.url)
    tasks = Outbox(app, store, attempts=1, timeout=0.3, backoff=0.05)

    async def send():
        async with store.async_engine.begin() as tx:
            return (await tasks.asend(tx, add.s(1, 2))).id

    async def until(condition):
        await asyncio.to_thread(wait_until, condition)

    async with store.worker():
        first = await send()
        await until(lambda: not store.status().backlog)
        caplog.clear()
        server.kill() if fault == "killed" else server.signal(signal.SIGSTOP)
        second = await send()
        await until(lambda: second in caplog.text)
        server.start() if fault == "killed" else server.signal(signal.SIGCONT)
        await until(lambda: not store.status().backlog)
    await store.aclose()
    assert {each["id"] for each in queued(server)} - {first} == {second}
    assert store.status().dead_letters == 0


def test_a_bad_call_is_refused_before_anything_is_written(store):
    app, add = make_app()
    tasks = Outbox(app, store)
    with store.engine.begin() as tx:
        with pytest.raises(TypeError, match="missing 1 required"):
            tasks.send(tx, add.s(1))
        with pytest.raises(TypeError, match=r"as in task\.s"):
            tasks.send(tx, add)
        with pytest.raises(TypeError, match="a chain is not one message"):
            tasks.send(tx, add.s(1, 2) | add.s(3))
        with pytest.raises(InvalidMessage, match="add cannot be stored as JSON"):
            tasks.send(tx, add.s(1, object()))
    assert store.status().backlog == 0


def test_a_message_that_is_no_task_becomes_a_dead_letter(store):
    Outbox(make_app()[0], store, attempts=1)
    with store.engine.begin() as tx:
        store.publish(tx, "celery.add", [1, 2])
    store.drain()
    assert store.status().dead_letters == 1


def test_a_task_that_is_called_as_a_function_always_runs_and_may_call_itself():
    app, _ = make_app()

    @app.task(deadline=100, shared=False)
    def dig(depth):
        return dig(depth - 1) if depth else seawall.time_left()

    with seawall.deadline(5):
        assert dig(2) <= 5 < dig.apply([2]).get() <= 100


@pytest.mark.parametrize("limit", [{"deadline": 5}, {"time_limit": 5}])
@pytest.mark.parametrize("first_is_read", [False, True])
def test_a_tasks_deadline_never_splits_its_writes(limit, first_is_read):
    app, books, bank = make_app()[0], [], seawall.Dependency("bank", timeout=100)

    @app.task(shared=False, **limit)
    def transfer():
        bank.call(books.append, "debit", idempotent=first_is_read, thread=False)
        clock.sleep(10)
        bank.call(books.append, "credit", idempotent=False, thread=False)
        return seawall.time_left()

    with virtual_time() as clock:
        result = transfer.apply().result
    if first_is_read:
        assert isinstance(result, seawall.DeadlineExceeded) and books == ["debit"]
    else:
        assert (result, books) == (5, ["debit", "credit"])


def test_a_task_that_rolls_back_and_goes_on_is_still_marked(store):
    app, runs = make_app()[0], []

    @app.task(bind=True, once=True, store=store, shared=False)
    def careless(self):
        self.tx.execute(sa.select(1))
        self.tx.rollback()
        runs.append(self.request.id)

    assert [careless.apply(task_id="t-1").state for _ in range(2)] == ["SUCCESS", "IGNORED"]
    assert runs == ["t-1"] and careless.acks_late


def test_a_task_that_rolls_back_and_goes_on_gives_way_to_a_copy_that_ran_meanwhile(store):
    app, states = make_app()[0], []
    with store.engine.begin() as tx:
        tx.execute(sa.text("CREATE TABLE ledger (who TEXT)"))

    @app.task(bind=True, once=True, store=store, shared=False)
    def careless(self, who):
        if who == "first":
            self.tx.execute(sa.select(1))
            self.tx.rollback()
            states.append(self.apply(["copy"], task_id="t-1").state)
        self.tx.execute(sa.text("INSERT INTO ledger VALUES (:who)"), {"who": who})

    states.append(careless.apply(["first"], task_id="t-1").state)
    with store.engine.connect() as tx:
        assert (tx.scalars(sa.text("SELECT who FROM ledger")).all(), states) == (["copy"], ["SUCCESS", "IGNORED"])


@pytest.mark.parametrize("hook", ["before_commit", "after_commit"])
def test_a_hook_fails_a_task_only_if_it_has_not_committed(store, server, caplog, hook):
    app, runs = make_app(server.url, backend="cache+memory://")[0], []

    @app.task(bind=True, once=True, store=store, shared=False)
    def pay(self):
        if not runs:
            sa.event.listen(self.tx, hook, lambda session: 1 / 0)
        runs.append(self.request.id)
        return "receipt"

    def deliver():
        pay.push_request(id="t-1", called_directly=False, delivery_info=MONEY)
        try:
            return pay()
        except (ZeroDivisionError, Ignore) as error:
            return type(error)

    has_committed = hook == "after_commit"
    assert [deliver(), deliver()] == (["receipt", Ignore] if has_committed else [ZeroDivisionError, "receipt"])
    assert ("ZeroDivisionError" in caplog.text) == has_committed


def test_a_task_may_return_the_result_of_another(store, server):
    app, add = make_app(server.url, backend="cache+memory://")

    @app.task(once=True, store=store, shared=False)
    def task():
        return add.delay(1, 2)

    task.push_request(id="t-1", called_directly=False, delivery_info=MONEY)
    assert [task().id] == [each["id"] for each in queued(server)]
    assert [each["task"] for each in queued(server, "money")] == ["seawall.follow_up"]


def test_a_task_that_is_sent_by_name_still_ignores_its_result(store, server):
    app, _ = make_app(server.url, backend="cache+memory://")
    task = app.task(name="quiet", once=True, store=store, ignore_result=True, shared=False)(plus)
    app.send_task("quiet", [1, 2])
    [sent] = queued(server)
    task.push_request(id="t-1", called_directly=False, ignore_result=sent["ignore_result"], delivery_info=MONEY)
    assert (task(1, 2), queued(server, "money")) == (3, [])


def test_a_task_whose_callbacks_cannot_be_sent_is_rolled_back_and_comes_again(store, server):
    app, add = make_app(server.url)
    app.conf.task_publish_retry = False
    task = app.task(name="linked", once=True, store=store, shared=False)(plus)

    def deliver():
        task.push_request(id="t-1", called_directly=False, callbacks=[add.s(1)], delivery_info=MONEY)
        return task(1, 2)

    server.kill()
    with pytest.raises(Reject) as rejection:
        deliver()
    server.start()
    assert rejection.value.requeue and deliver() == 3
    assert [each["task"] for each in queued(server, "money")] == ["seawall.follow_up"]


@pytest.mark.parametrize(
    ("backend", "ignored", "follow_ups"),
    [(None, False, 0), ("cache+memory://", True, 0), ("cache+memory://", False, 1)],
)
def test_only_a_delivered_task_with_a_result_to_store_costs_a_follow_up(store, server, backend, ignored, follow_ups):
    task = make_app(server.url, backend=backend)[0].task(name="once", once=True, store=store, shared=False)(plus)
    assert task(1, 2) == task.apply([1, 2]).get() == 3
    if not hasattr(celery.app.task, "get_actual_ignore_result"):
        task.ignore_result = ignored  # Older releases store a result whatever the call says.
    task.push_request(id="t-1", called_directly=False, ignore_result=ignored, delivery_info=MONEY)
    assert task(1, 2) == 3
    assert (len(queued(server, "money")), queued(server)) == (follow_ups, [])


def test_an_eager_task_whose_database_is_down_fails_unrun(tmp_path):
    app, runs = make_app()[0], []

    @app.task(once=True, store=Store(f"sqlite:///{tmp_path}/no/such.db"), shared=False)
    def task():
        runs.append(1)

    assert isinstance(task.apply().result, sa.exc.OperationalError)
    assert not runs


def test_a_task_that_is_acknowledged_late_runs_again_after_a_crash(store):
    app, add = make_app(task_acks_late=True)
    Outbox(app, store)
    assert [add.apply([1, 2], headers={"seawall_sending": "same"}).result for _ in range(2)] == [3, 3]


@pytest.mark.parametrize(
    ("options", "complaint"),
    [({"deadline": "soon"}, "deadline"), ({"once": "yes"}, "once"), ({"once": True}, "store=")],
)
def test_wrong_options_are_named(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        make_app()[0].task(name="wrong", shared=False, **options)(plus)(1, 2)


async def test_a_result_backend_that_is_down_uses_no_attempt(server, store, tmp_path, caplog):
    backend = redis_server(tmp_path)
    policy = {"retry_policy": {"max_retries": 0}}
    app, add = make_app(server.url, backend=backend.url, result_backend_transport_options=policy)
    tasks = Outbox(app, store, attempts=1, backoff=0.05)
    with store.engine.begin() as tx:
        id = tasks.send(tx, add.s(1, 2)).id
    async with store.worker():
        await asyncio.to_thread(wait_until, lambda: id in caplog.text)
        with backend:
            await asyncio.to_thread(wait_until, lambda: not store.status().backlog)
    assert [each["id"] for each in queued(server)] == [id]


def test_a_once_task_cannot_be_acknowledged_early(store):
    def early(): ...

    with pytest.raises(ValueError, match="needs acks_late"):
        make_app()[0].task(early, once=True, acks_late=False, store=store, shared=False, lazy=False)


def test_a_once_task_that_is_a_class_can_be_made_again_after_celery_has_bound_it():
    class Charge(Task):
        name, once = "charge", True

    for _ in range(2):
        task = make_app()[0].register_task(Charge())
        assert task.acks_late and task.retry_on_worker_lost

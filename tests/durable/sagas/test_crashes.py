import contextlib
import runpy
import signal
import threading

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from seawall import idempotency
from seawall.durable import Saga
from tests.durable.sagas.support import finish, start
from tests.durable.support import effect, effects_in, on_sqlite, worker_process, write_app
from tests.support.processes import wait_until

APP = """
    from seawall.durable import Saga

    def note(name, context):
        with open("calls", "a") as calls:
            print(name, context.idempotency_key, file=calls)

    def first_time():
        return not os.path.exists("struck") and not pathlib.Path("struck").touch()

    def charge(context):
        note("charge", context)
        if context.input == "die" and first_time():
            os.kill(os.getpid(), signal.SIGKILL)

    def book(context):
        if context.input == "freeze" and first_time():
            signal.raise_signal(signal.SIGSTOP)
            time.sleep(0.2)
        record(context.tx, "booked")

    saga = Saga("pay").step("charge", charge, undo=lambda context: note("refund", context))
    store.register(saga.step("book", book, undo=None, local=True))
"""


@pytest.fixture
def begin(store, url, tmp_path):
    write_app(tmp_path, url, APP, lease=1)
    same_steps = Saga("pay").step("charge", repr, undo=repr).step("book", repr, undo=None, local=True)
    return lambda input: start(store, store.register(same_steps), input)


@pytest.fixture
def take_over(tmp_path, monkeypatch):
    """The next worker runs here, which saves starting a process."""

    def drain():
        assert (tmp_path / "struck").exists()  # so its steps will not strike this process
        monkeypatch.chdir(tmp_path)
        with contextlib.closing(runpy.run_path("app.py")["store"]) as store:
            store.drain()

    return drain


def calls_in(folder):
    return [line.split() for line in (folder / "calls").read_text().splitlines()]


def test_another_worker_repeats_a_dead_workers_step_with_the_same_key(store, begin, take_over, tmp_path):
    id = begin("die")
    with worker_process(tmp_path, "--drain") as worker:
        assert worker.wait(90) == -signal.SIGKILL, worker.log.read_text()
    take_over()
    first, second = calls_in(tmp_path)
    assert (first, store.saga(id).state, effects_in(store)) == (second, "completed", ["booked"])


@on_sqlite
def test_a_step_that_died_is_undone_if_the_saga_is_cancelled_meanwhile(store, begin, take_over, tmp_path):
    id = begin("die")
    with worker_process(tmp_path) as worker:
        worker.wait(90)
    store.sagas.cancel(id)
    take_over()
    assert ([name for name, _ in calls_in(tmp_path)], store.saga(id).state) == (["charge", "refund"], "compensated")


def test_the_late_commit_of_a_worker_paused_past_its_lease_is_refused(store, begin, take_over, tmp_path):
    id = begin("freeze")
    with worker_process(tmp_path, "--drain") as frozen:
        wait_until((tmp_path / "struck").exists, timeout=90)
        take_over()
        ended = store.saga(id)
        frozen.send_signal(signal.SIGCONT)
        assert frozen.wait(90) == 0, frozen.log.read_text()
    assert (ended.state, store.saga(id), effects_in(store)) == ("completed", ended, ["booked"])


def test_a_slow_charge_that_lands_after_its_refund_charges_nobody(store, patient_undos):
    billing, refunded, answers = FastAPI(), threading.Event(), []
    billing.add_middleware(idempotency.ASGIMiddleware, store=store, scope=lambda request: "shop", atomic=True)

    @billing.post("/charges")
    def take():
        with store.engine.begin() as tx:
            tx.execute(effect("charged"))
            idempotency.current().complete(tx, None)

    @billing.post("/refunds")
    def give_back(key: str):
        with store.engine.begin() as tx:
            if idempotency.current().undo(tx, key):
                tx.execute(effect("refunded"))
            idempotency.current().complete(tx, None)

    def post(path, context, **query):
        return TestClient(billing).post(path, params=query, headers={"Idempotency-Key": context.idempotency_key})

    def charge(context):
        refunded.wait(60)
        answers.append(post("/charges", context).status_code)

    def refund(context):
        post("/refunds", context, key=context.forward_key).raise_for_status()

    saga = finish(store, Saga("pay").step("charge", charge, undo=refund, timeout=0.05, attempts=1, backoff=0.01))
    refunded.set()
    assert (saga.state, wait_until(lambda: answers), effects_in(store)) == ("compensated", [410], [])

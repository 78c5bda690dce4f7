import json
import threading

import pytest

import seawall
from seawall._cli import sagas as sagas_command
from seawall._cli import status as status_command
from seawall.durable import Saga, SagaError
from seawall.durable._queue.retries import RetryRule
from seawall.durable.sagas import _maintenance, _runner
from seawall.durable.sagas.events import SagasStillStuck, SagaStuck
from tests.durable.sagas.support import DOWN, NO, SHUT, Calls, finish, start
from tests.durable.support import effect, effects_in, eventually, of_type, on_sqlite
from tests.support.cli import CliRunner


@pytest.mark.parametrize(
    ("during", "expected"), [("b", "a b undo_b undo_b undo_a"), ("c", "a b c undo_c undo_b undo_b undo_a")]
)
def test_a_cancelled_sagas_undos_run_to_the_end(store, during, expected):
    def cancel(context):
        assert store.sagas.cancel(context.saga_id, "changed her mind").state == "compensating"

    saga = finish(store, (calls := Calls()).saga(**{during: [cancel]}, undo_b=[DOWN], undo_a=[cancel]))
    assert (saga.state, saga.reason, calls) == ("compensated", "cancelled: changed her mind", expected.split())


def test_cancelled_before_it_began_it_calls_nothing(store):
    id = start(store, store.register((calls := Calls()).saga()))
    assert store.sagas.cancel(id).state == "compensated"
    assert (store.status().backlog, store.drain(), calls) == (0, None, [])


async def test_cancelling_ends_a_backoff(store):
    id = start(store, store.register((calls := Calls()).saga(b=[seawall.CircuitOpen(retry_after=600)])))
    async with store.worker():
        await eventually(lambda: any(entry.kind == "postponed" for entry in store.saga(id).history))
        store.sagas.cancel(id)
        assert (await store.asaga(id, wait=60)).state == "compensated"
    assert calls == ["a", "b", "undo_b", "undo_a"] and not any(each.retrying for each in store.status().subscriptions)


@pytest.mark.parametrize("pivot", [False, True])
def test_a_local_step_that_is_cancelled_in_flight_is_rolled_back(store, pivot):
    def write(context):
        store.sagas.cancel(context.saga_id)
        context.tx.execute(effect("written"))

    calls = Calls()
    saga = finish(store, Saga("local").step("a", write, undo=calls.step("undo"), local=True, pivot=pivot))
    assert (saga.state, effects_in(store), calls) == ("compensated", [], [])


@on_sqlite
def test_it_is_too_late_to_cancel_from_the_pivot_on(store):
    def too_late(context):
        with pytest.raises(SagaError, match="only goes forward"):
            store.sagas.cancel(context.saga_id)

    saga = finish(store, Calls().saga(pivot="b", b=[too_late], c=[too_late]))
    assert [entry.kind for entry in saga.history] == ["done"] * 3
    with pytest.raises(SagaError, match="has completed"):
        store.sagas.cancel(saga.id)


@on_sqlite
def test_a_cancel_is_refused_while_a_pivot_that_has_an_undo_is_in_flight(store):
    def too_late(context):
        with pytest.raises(SagaError, match="pivot in flight"):
            store.sagas.cancel(context.saga_id)

    saga = finish(store, Saga("pay").step("a", too_late, undo=repr, pivot=True))
    assert [entry.kind for entry in saga.history] == ["done"]


@on_sqlite
def test_a_cancelled_step_is_undone_though_it_and_its_undo_meet_an_open_circuit(store):
    def cancel(context):
        store.sagas.cancel(context.saga_id)
        raise SHUT

    saga = finish(store, (calls := Calls()).saga(a=[cancel], undo_a=[SHUT]))
    assert (saga.state, calls) == ("compensated", ["a", "undo_a", "undo_a"])


def test_a_saga_whose_message_was_discarded_is_stuck_until_retried(store, monkeypatch):
    id = start(store, store.register(Calls().saga()))
    with store.engine.begin() as tx:
        tx.exec_driver_sql("DELETE FROM seawall_queue")
    monkeypatch.setattr(_maintenance, "LEASES_FOR_A_DEPLOY", -1)
    store._watch_sagas()
    assert store.saga(id).state == "stuck"
    store.sagas.retry(id)
    store.drain()
    assert store.saga(id).state == "completed"


def test_an_exhausted_undo_is_stuck_loudly_until_retried(store, emitted):
    saga = finish(store, (calls := Calls()).saga(c=[NO], undo_b=[DOWN] * 3))
    store._watch_sagas()
    assert (saga.state, saga.reason) == ("stuck", "the undo of b failed: ConnectionError: down")
    assert of_type(emitted, SagaStuck) == [SagaStuck("trip", saga.id, saga.reason)]
    assert (of_type(emitted, SagasStillStuck), store.status().stuck_sagas) == ([SagasStillStuck("trip", 1)], 1)
    store.sagas.retry(saga.id)
    store.drain()
    assert (store.saga(saga.id).state, calls[3:]) == ("compensated", [*["undo_b"] * 4, "undo_a"])
    with pytest.raises(SagaError, match="not stuck"):
        store.sagas.retry(saga.id)


@on_sqlite
@pytest.mark.parametrize(
    ("outcome", "then", "state"),
    [("done", ["c"], "completed"), ("refused", ["undo_a"], "compensated"), ("compensated", [], "compensated")],
)
def test_an_operator_says_what_became_of_the_pivot(store, outcome, then, state):
    saga = finish(store, (calls := Calls()).saga(pivot="b", b=[DOWN, DOWN]))
    store.sagas.resolve(saga.id, "asked the bank", outcome=outcome, result=7)
    store.drain()
    assert (store.saga(saga.id).state, calls[3:]) == (state, then)


@pytest.mark.parametrize(
    ("deployed", "reason"),
    [
        ({"version": 2}, "version 1 of trip is not registered"),
        ({"pivot": "b"}, "steps of version 1 of trip have changed"),
    ],
)
def test_a_deploy_that_drops_a_running_version_leaves_it_stuck_with_the_reason(new_store, deployed, reason):
    old, new, calls = new_store(), new_store(), Calls()
    id = start(old, old.register(calls.saga()))
    new.register(calls.saga(**deployed))
    new.drain()
    assert (new.saga(id).state, calls) == ("stuck", []) and reason in new.saga(id).reason
    with pytest.raises(SagaError, match="stuck on no step"):
        new.sagas.resolve(id, "what?")
    new.sagas.retry(id)
    old.drain()
    assert old.saga(id).state == "completed"


@on_sqlite
async def test_an_old_worker_leaves_a_new_version_alone_but_not_for_ever(new_store, emitted, monkeypatch):
    old, new = new_store(), new_store()
    old.register(Calls().saga())
    id = start(new, new.register(Calls().saga(version=2)))
    async with old.worker():
        await eventually(lambda: any("leaves it to a newer one" in str(event) for event in emitted))
        assert old.saga(id).state == "running"
        monkeypatch.setattr(_runner, "LEASES_FOR_A_DEPLOY", 0)
        assert (await old.asaga(id, wait=60)).state == "stuck"


def test_a_saga_that_no_worker_knows_is_stuck_until_one_does(new_store, monkeypatch):
    knows, other = new_store(), new_store()
    id = start(knows, knows.register(Calls().saga()))
    other._watch_sagas()
    monkeypatch.setattr(_maintenance, "LEASES_FOR_A_DEPLOY", -1)
    knows._watch_sagas()
    assert other.saga(id).state == "running"
    other._watch_sagas()
    assert other.saga(id).state == "stuck" and "no worker has run trip" in other.saga(id).reason
    knows.drain()
    assert other.saga(id).state == "completed"


@on_sqlite
def test_a_row_that_cannot_be_read_is_stuck_and_a_dead_letter(store):
    start(store, store.register(Calls().saga()))
    store._consumers["saga:trip"].retry = RetryRule.of(attempts=1, retry_for=60, backoff=1)
    with store.engine.begin() as tx:
        tx.exec_driver_sql("UPDATE seawall_sagas SET history = '[{'")
    store.drain()
    assert (store.status().stuck_sagas, store.status().dead_letters) == (1, 1)


@on_sqlite
@pytest.mark.parametrize(
    "damage", ["history = '[{'", """history = '[{"sort": 1}]'""", "plan = '7'", "input = ''", "headers = '{'"]
)
def test_a_damaged_row_is_listed_and_named_and_hinders_no_other(store, url, damage):
    def run(verb, *arguments):
        return CliRunner().invoke(sagas_command.command, [verb, url, *arguments])

    saga = store.register(Calls().saga(pivot="a", b=[NO, NO]))
    for id in ("damaged", "whole"):
        start(store, saga, id=id)
        store.drain()
    with store.engine.begin() as tx:
        tx.exec_driver_sql(f"UPDATE seawall_sagas SET {damage} WHERE id = 'damaged'")
    in_list = {each["id"]: each["reason"] for each in json.loads(run("list", "--json").stdout)}
    assert "cannot be read" in in_list["damaged"] and in_list["whole"] == "b failed after the pivot: no"
    assert "cannot be read" in run("list").stdout
    shown, retried = run("show", "damaged"), run("retry", "--all")
    assert (shown.exit_code, retried.exit_code, retried.stdout) == (2, 2, "whole is running.\n")
    assert all("saga damaged cannot be read" in each.stderr for each in (shown, retried))


def test_cancels_that_race_the_worker_leave_nothing_half_done(store):
    saga = store.register((calls := Calls()).saga())
    with store.engine.begin() as tx:
        ids = [store.start(tx, saga) for _ in range(30)]
    worker, accepted = threading.Thread(target=store.drain), set()
    worker.start()
    for id in ids:
        try:
            accepted.add(store.sagas.cancel(id).id)
        except SagaError as error:
            assert "has completed" in str(error)
    worker.join()
    store.drain()
    for id in ids:
        made = [(context.step, bool(context.forward_key)) for context in calls.contexts if context.saga_id == id]
        forward, undone = ([step for step, undo in made if undo == wanted] for wanted in (False, True))
        expected = ("compensated", forward[::-1]) if id in accepted else ("completed", [])
        assert (store.saga(id).state, undone) == expected


def test_the_commands_need_only_the_url(store, url):
    def run(verb, *arguments, status=0):
        result = CliRunner().invoke(sagas_command.command, [verb, url, *arguments])
        assert result.exit_code == status, result.output
        return result.output

    assert run("list") == "No sagas.\n"
    saga = Calls().saga(c=[NO], undo_b=[ConnectionError("[red]\x1b[2Jdown")] * 4)
    finish(store, saga, {"order": 7}, id="first")
    assert "first" in run("list", "--state", "STUCK") and run("list", "--name", "other") == "No sagas.\n"
    assert json.loads(CliRunner().invoke(status_command.command, [url, "--json"]).output)["stuck_sagas"] == 1
    assert "Stuck" in CliRunner().invoke(status_command.command, [url]).output
    assert run("retry", "--all") == "first is compensating.\n"
    store.drain()
    assert "only a pivot" in run("resolve", "first", "--note", "x", "--as", "refused", status=2)
    assert "--result" in run("resolve", "first", "--note", "x", "--result", "{", status=2)
    run("resolve", "first", "--note", "refunded by phone")
    store.drain()
    shown = run("show", "first")
    lines = [" ".join(line.split()[2:]) for line in shown.splitlines()[-10:]]
    assert lines[:3] == ['ok -> | | a done: "A"', '| ok -> | b done: "B"', "| | no -> c refused: no"]
    assert lines[-2:] == ["| <- ok | undo of b done by hand: refunded by phone", '<- ok | | undo of a done: "UNDO_A"']
    assert "[red]" in shown and "\x1b" not in shown
    assert json.loads(run("show", "first", "--json"))["state"] == "compensated"
    assert run("cancel", start(store, saga, id="second")) == "second is compensated.\n"
    assert "there is no saga" in run("show", "third", status=2)
    assert "say which" in run("retry", status=2)


@on_sqlite
@pytest.mark.parametrize(("then", "expected"), [("retry", "charge refund"), ("resolve", "charge unbook refund")])
def test_a_cancel_counts_while_a_partly_committed_step_waits_for_a_person(store, then, expected):
    def book(step):
        step.tx.execute(effect("booked"))
        if not mended:
            step.tx.connection().connection.commit()
            raise DOWN

    calls, mended = Calls(), []
    saga = Saga("order").step("charge", calls.step("charge"), undo=calls.step("refund"))
    saga = finish(store, saga.step("book", book, undo=calls.step("unbook"), local=True))
    assert saga.state == store.sagas.cancel(saga.id).state == "stuck"
    mended.append(store.sagas.retry(saga.id) if then == "retry" else store.sagas.resolve(saga.id, "booked by hand"))
    store.drain()
    assert (store.saga(saga.id).state, calls) == ("compensated", expected.split())


@on_sqlite
def test_a_partly_committed_pivot_cannot_be_cancelled_but_can_be_resolved_as_refused(store):
    def book(step):
        step.tx.execute(effect("booked"))
        step.tx.connection().connection.commit()
        raise DOWN

    calls = Calls()
    saga = Saga("order").step("charge", calls.step("charge"), undo=calls.step("refund"))
    saga = finish(store, saga.step("book", book, undo=None, local=True, pivot=True))
    with pytest.raises(SagaError, match="has reached its pivot"):
        store.sagas.cancel(saga.id)
    store.sagas.resolve(saga.id, "removed by hand", outcome="refused")
    store.drain()
    assert (store.saga(saga.id).state, calls) == ("compensated", ["charge", "refund"])

"""Seeing why messages wait, and steering them: from Python on each database, and from the command line."""

import json

import pytest
import sqlalchemy as sa

from seawall._cli._group import seawall
from seawall.durable import GiveUp
from seawall.durable._db.schema import backlog_samples, workers
from seawall.durable._queue import samples, status
from seawall.durable._worker import maintenance
from tests.durable.support import effects_in, eventually, on_sqlite, publish, record
from tests.support.cli import CliRunner


@pytest.fixture
def mail(store, whole_backoffs):
    """A handler that fails while its list holds an error, and then waits an hour for its retry."""
    errors = [ConnectionError("the mail server is down")]

    @store.handler("order.paid", name="receipts", backoff=3600)
    def send(tx, message):
        if message.data == "bad":
            raise GiveUp(f"no address for {message.id}")
        for error in errors:
            raise error
        record(tx, message)

    store.migrate()
    return errors


async def work_until(store, condition):
    async with store.worker():
        return await eventually(condition)


def receipts(store):
    [found] = store.status().subscriptions
    return found


def run(*arguments, code=0):
    result = CliRunner().invoke(seawall, list(map(str, arguments)))
    assert result.exit_code == code, result.output
    return result.output


async def test_retrying_messages_show_their_error_and_can_be_retried_now(store, mail):
    first, _ = publish(store, "a", "b", key="ada")
    publish(store, "c")
    why = await work_until(store, lambda: (now := receipts(store)).retrying == 2 and now.blocked and now.why)
    assert why == "2 retrying after ConnectionError: the mail server is down"
    assert receipts(store).why.startswith("no running worker has it; 2 retrying")

    [waiting] = store.messages.list("retrying", id_or_key="ada")
    assert (waiting.id, waiting.failures, waiting.message) == (first, 1, None)
    whole = store.messages.get(waiting.number)
    assert (whole.message.data, whole.errors[0].error) == ("a", waiting.last_error)
    assert len(store.messages.list("retrying", offset=1)) == store.messages.count("retrying", at_most=1) == 1

    mail.clear()
    assert store.messages.retry_now(numbers=[]) == 0
    assert store.messages.retry_now(numbers=[waiting.number, 2**70]) == 1
    assert store.messages.retry_now(subscription="receipts") == 2
    await store.worker().run(drain=True)
    assert [each for each in effects_in(store) if each != "c"] == ["a", "b"]
    assert store.messages.get(waiting.number) is None and receipts(store).why is None


def test_only_a_delayed_message_can_be_cancelled(store, mail):
    mail.clear()
    by_id, by_number, kept = publish(store, 1, 2, 3, delay=3600)
    store.pause("receipts")
    [due] = publish(store, 4)
    store.drain()
    [in_outbox] = publish(store, 5, delay=3600)
    numbers = {each.id: each.number for state in ("delayed", "ready") for each in store.messages.list(state)}

    assert store.messages.cancel(id=in_outbox) == store.messages.cancel(id=by_id) == 1
    assert store.messages.cancel(numbers=[numbers[by_number]]) == 1
    assert store.messages.cancel(id=due) == store.messages.cancel(numbers=[numbers.get(due, 0)]) == 0
    with pytest.raises(TypeError, match="say which"):
        store.messages.cancel()
    store.resume("receipts")
    store.drain()
    assert [each.id for each in store.messages.list("delayed")] == [kept] and effects_in(store) == ["4"]


async def test_a_pause_holds_for_the_workers_of_other_processes(store, new_store, mail):
    mail.clear()
    operator = new_store()
    assert operator.pause("receipts", by="ada") and not operator.pause("receipts", by="bob")
    publish(store, "a")
    async with store.worker():
        await eventually(lambda: receipts(operator).backlog and receipts(operator).workers)
        assert receipts(operator).why == "paused by ada" and not effects_in(store)
        assert operator.resume("receipts") and not operator.resume("receipts")
        await eventually(lambda: effects_in(store))
    with pytest.raises(ValueError, match="did you mean 'receipts'"):
        operator.pause("reciepts")


async def test_workers_and_their_messages_in_flight_are_listed(store, monkeypatch):
    released = []

    @store.handler("order.paid", name="slow")
    async def slow(tx, message):
        await eventually(lambda: released)

    store.migrate()
    [id] = publish(store, "a")
    async with store.worker():
        [held] = await eventually(lambda: store.messages.list("in_flight"))
        [worker] = await eventually(store.workers)
        assert (held.id, worker.alive, list(worker.subscriptions)) == (id, True, ["slow"])
        with store.engine.connect() as connection:
            row = connection.execute(sa.select(workers)).one()._asdict()
        monkeypatch.setattr(status, "BEHIND_AFTER", -1)
        assert receipts(store).why == "it waits for the messages in flight"
        released.append(True)
    assert store.workers() == []
    with store.engine.begin() as tx:
        tx.execute(sa.insert(workers), row | {"expires_at": row["started_at"]})
    assert not store.workers()[0].alive and store.status().workers == 0


def test_dead_letters_are_grouped_by_cause(store, mail):
    mail[:] = [GiveUp("the template is missing")]
    for order in range(3):
        publish(store, "bad", id=f"order-{order}")
    publish(store, "first", "second", key="ada")
    store.drain()
    addresses, template = store.dead_letters.causes()
    assert (addresses.cause, addresses.count, template.count) == ("GiveUp: no address for #", 3, 1)
    assert "dead letters hold back" in receipts(store).why
    assert store.dead_letters.discard(cause=addresses.cause, subscription="receipts") == 3
    assert [each.last_error for each in store.messages.list("dead")] == [template.cause]


def test_a_bounded_status_agrees_with_the_exact_one_or_says_that_it_is_partial(store, mail, monkeypatch):
    monkeypatch.setattr(status, "_FEWEST_ROWS_READ", 4)
    publish(store, *["bad"] * 5)
    publish(store, "bad", "blocked", "blocked", key="ada")
    publish(store, "later", delay=3600)
    store.drain()

    def counts(most_rows):
        with store._database.open("read") as connection:
            [each] = status.read(connection, most_rows).subscriptions
        return each.backlog, each.blocked, each.delayed, each.dead_letters, each.partial

    assert counts(2) == counts(None) == (2, 2, 1, 6, False)
    publish(store, *["blocked"] * 5, key="ada")
    store.drain()
    assert counts(2) == (4, 4, 1, 6, True)


def test_a_minute_is_sampled_once_and_kept_for_a_day(store, mail, monkeypatch):
    publish(store, "bad")
    store.drain()
    for minute in (1, 1, 1400, 1450):
        monkeypatch.setattr(samples, "_this_minute", lambda connection, minute=minute: minute * samples.MINUTE)
        samples.record(store._database)
    with store.engine.connect() as connection:
        assert len(connection.execute(sa.select(backlog_samples)).all()) == 4
        found = samples.read(connection, ["receipts", "idle"], 60)
    assert found == {"receipts": [(50, 0, 0, 1), (0, 0, 0, 1)], "idle": [(50, 0, 0, 0), (0, 0, 0, 0)]}


@on_sqlite
async def test_a_worker_samples_the_backlogs(store, mail, monkeypatch):
    def sampled():
        with store.engine.connect() as connection:
            return samples.read(connection, ["receipts"], 60)["receipts"]

    monkeypatch.setattr(maintenance, "SAMPLE_EVERY", 0.01)
    assert await work_until(store, sampled)


@on_sqlite
async def test_the_commands(store, url, mail):
    publish(store, "a", "bad")
    [later] = publish(store, "b", delay=3600)
    assert "(outbox): no worker is running" in run("status", url)
    async with store.worker():
        await eventually(lambda: (now := receipts(store)).retrying and now.dead_letters and now.workers)
        assert "alive" in run("workers", url)
    assert "No worker" in run("workers", url)
    assert "1 retrying after ConnectionError: the mail server is down" in run("status", url)
    assert "GiveUp: no address for #" in run("dead-letters", "causes", url)

    [waiting] = json.loads(run("messages", "list", url, "--json"))
    assert 'Data: "a"' in run("messages", "show", url, waiting["number"])
    assert "only a delayed message" in run("messages", "cancel", url, waiting["number"], code=2)
    assert "1 message will be tried now" in run("messages", "retry", url, "--subscription", "receipts")
    assert later in run("messages", "list", url, "--state", "delayed")
    assert "Cancelled 1 message" in run("messages", "cancel", url, "--id", later)

    assert "is paused" in run("pause", url, "receipts") and "receipts: paused by" in run("status", url)
    assert "is resumed" in run("resume", url, "receipts")
    assert "did you mean" in run("pause", url, "receipt", code=2)


@on_sqlite
@pytest.mark.parametrize(("name", "lines"), [("notifications.receipts", 3), ("notifications." * 4 + "receipts", 9)])
def test_a_name_stays_whole_in_80_columns_and_in_a_table_if_it_can(store, url, name, lines):
    store.handler("order.paid.by-card-or-by-invoice", name=name)(record)
    store.migrate()
    terminal = {"COLUMNS": "80", "FORCE_COLOR": "1", "TERM": "xterm"}
    output = CliRunner().invoke(seawall, ["status", url], env=terminal).output
    assert name in output and len(output.splitlines()) == lines

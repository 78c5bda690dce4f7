"""A failover under asynchronous replication loses the last commits. Their work must be done again, not forgotten."""

import pytest

from seawall.durable import Saga
from seawall.durable.sagas import _records
from seawall.durable.sagas._batcher import SagaBatcher
from tests.durable.sagas.support import DOWN, NO, Calls, finish, start
from tests.durable.support import on_sqlite


@pytest.fixture
def lose(monkeypatch):
    """The first change that meets the condition is acknowledged, but is not in the database afterwards."""

    def arrange(condition):
        async def apply(batcher, change):
            if lost or not condition(change):
                return await really_apply(batcher, change)
            lost.append(change)
            return True

        lost, really_apply = [], SagaBatcher.apply
        monkeypatch.setattr(SagaBatcher, "apply", apply)
        return lost

    return arrange


def test_a_last_step_whose_record_is_lost_runs_again_with_the_same_key(store, lose):
    lost = lose(lambda change: change.after.state in _records.ENDINGS)
    saga = finish(store, (calls := Calls()).saga())
    assert lost and (saga.state, calls) == ("completed", ["a", "b", "c", "c"])
    assert calls.contexts[-1].idempotency_key == calls.contexts[-2].idempotency_key


@on_sqlite
@pytest.mark.parametrize(
    ("scripts", "condition", "state"),
    [
        ({"b": [DOWN]}, lambda change: change.after.message_id != change.before.message_id, "completed"),
        ({"c": [NO]}, lambda change: change.after.state == "compensated", "compensated"),
        ({"c": [NO], "undo_a": [ValueError()] * 2}, lambda change: change.after.state == "stuck", "stuck"),
    ],
)
def test_a_lost_retry_or_ending_leaves_no_saga_without_a_message(store, lose, scripts, condition, state):
    lost = lose(condition)
    assert finish(store, Calls().saga(**scripts)).state == state and lost


@on_sqlite
def test_a_signal_whose_waking_is_lost_wakes_the_saga_again(store, lose):
    id = start(store, store.register(Saga("pay").wait_for("paid", timeout=3600)))
    store.drain()
    lost = lose(lambda change: change.drops_message)
    with store.engine.begin() as tx:
        store.signal(tx, id, "paid")
    store.drain()
    assert lost and store.saga(id).state == "completed"

import contextlib
import subprocess
import sys

import pytest
import sqlalchemy as sa

from seawall.durable import Saga, StepFailed
from seawall.testing import BrokenSaga, aexplore_saga, explore_saga
from tests.durable.sagas.support import NO, Calls
from tests.durable.support import effect, effects, effects_in, on_sqlite


class Bank:
    """Sound, but for the one flaw that it is given."""

    def __init__(self, flaw=None):
        self.flaw = flaw

    def reset(self):
        self.paid, self.charged, self.undone = 0, set(), set()

    def charge(self, step):
        if step.idempotency_key in self.undone and self.flaw != "no tombstone":
            raise StepFailed("undone")
        if step.idempotency_key not in self.charged or self.flaw == "charges copies":
            self.paid += 1
            self.charged.add(step.idempotency_key)
        return {"receipt": 7}

    async def refund(self, step):
        if self.flaw == "needs the result":
            step.results["charge"]
        charged = step.forward_key in self.charged or self.flaw == "refunds blindly"
        if charged and (step.forward_key not in self.undone or self.flaw == "refunds copies"):
            self.paid -= 1
        self.undone.add(step.forward_key)

    def explore(self, **options):
        saga = Saga("pay").step("charge", self.charge, undo=self.refund)
        saga.step("ship", lambda step: None, undo=None, pivot=True).step(
            "mail", lambda step: None, undo=None, attempts=1
        )
        return explore_saga(
            saga, setup=self.reset, invariant=lambda saga: self.paid == (saga.state == "completed"), **options
        )


def test_a_sound_saga_passes_every_schedule():
    assert Bank().explore(faults=1).schedules == 1 + 9 + 8 + 8
    found = Bank().explore(faults=3)
    assert found.schedules > Bank().explore(faults=2).schedules and found.completed and found.compensated


@pytest.mark.parametrize(
    ("flaw", "schedule", "words"),
    [
        ("no tombstone", {"charge": "late"}, "charge lands late: done"),
        ("charges copies", {"charge": "timeout"}, "invariant returned False"),
        ("refunds blindly", {"charge": "outage"}, "charge fails every attempt, with no effect"),
        ("needs the result", {"charge": "outage"}, "the undo of charge failed: KeyError"),
        ("refunds copies", {"charge": "timeout", "undo charge": "crash_after"}, "a crash after its effect"),
    ],
)
def test_it_names_the_shortest_schedule_that_shows_a_flaw(flaw, schedule, words):
    for options in ({}, {"only": schedule}):
        with pytest.raises(BrokenSaga, match=words) as broken:
            Bank(flaw).explore(**options)
        assert broken.value.schedule == schedule and f"only={schedule}" in str(broken.value)


def test_an_undo_that_never_ran_fails_the_test():
    saga = Saga("never").step("a", Calls().step("a", *[NO] * 999), undo=None).step("b", repr, undo=repr)
    with pytest.raises(BrokenSaga, match="no schedule ran the undo of b"):
        explore_saga(saga, setup=list, invariant=lambda saga: None)


def test_a_saga_that_a_bug_always_turns_back_does_not_pass():
    saga = Saga("typo").step("charge", lambda step: step.input["cnets"], undo=repr)
    with pytest.raises(BrokenSaga, match="no step was refused: charge failed: KeyError"):
        explore_saga(saga, {"cents": 1}, setup=list, invariant=lambda saga: None)


def test_a_fakes_assertion_is_not_taken_for_a_failure_of_the_step():
    seen = set()

    def charge(step):
        assert step.saga_id not in seen, "charged twice"
        seen.add(step.saga_id)

    with pytest.raises(BrokenSaga, match="charged twice"):
        explore_saga(Saga("pay").step("charge", charge, undo=repr), setup=list, invariant=lambda saga: None)


@pytest.mark.parametrize("final", [False, True])
def test_a_pivot_that_refuses_its_own_retry_is_settled_by_an_operator_unless_it_says_final(final):
    shipped = []

    def ship(step):
        if shipped:
            raise StepFailed("there is none left", final=final)
        shipped.append(1)

    saga = Saga("ship").step("ship", ship, undo=None, pivot=True)
    with pytest.raises(BrokenSaga, match="invariant returned False") if final else contextlib.nullcontext():
        explore_saga(
            saga, setup=shipped.clear, invariant=lambda saga: saga.state == "completed", only={"ship": "crash_after"}
        )


def test_a_schedule_with_a_typo_does_not_pass():
    with pytest.raises(ValueError, match="cannot meet"):
        Bank().explore(only={"chrage": "late"})


@on_sqlite
async def test_local_steps_commit_or_roll_back_as_in_a_worker(store):
    async def write(step):
        await step.tx.execute(effect("+"))

    def reset():
        with store.engine.begin() as tx:
            tx.execute(sa.delete(effects))

    def invariant(saga):
        assert effects_in(store) in ([["+"]] if saga.state == "completed" else [[], ["+", "-"]])

    saga = Saga("local").step("a", write, undo=lambda step: step.tx.execute(effect("-")).close(), local=True)
    saga.step("last", lambda step: None, undo=repr, local=True)
    with pytest.raises(ValueError, match="give store="):
        await aexplore_saga(saga, setup=reset, invariant=invariant)
    assert (await aexplore_saga(saga, setup=reset, invariant=invariant, store=store)).compensated > 3
    await aexplore_saga(
        saga, setup=reset, invariant=lambda saga: not effects_in(store), store=store, only={"a": "cancel"}
    )


def test_importing_the_test_kit_loads_no_library():
    code = "import sys; from seawall.testing import *; assert not {'sqlalchemy', 'seawall.durable'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def explore_waiting(flaw=None, *, pivot=False, **options):
    """The charge only authorizes. The money moves when the bank confirms it."""
    bank = {}

    def confirm(step):
        if flaw == "confirms a voided charge" or "voided" not in bank:
            bank["paid"] = bank.get("paid", 0) + 1 if flaw == "confirms copies" else 1
        return {"receipt": step.results["charge"]}

    def void(step):
        bank.update(voided=True, paid=bank.get("paid", 0) if flaw == "keeps an early payment" else 0)

    saga = Saga("pay").step("charge", lambda step: 7, undo=None if pivot else void, pivot=pivot)
    saga.wait_for("paid", timeout=60).step(
        "ship", lambda step: step.results["paid"]["receipt"], undo=None, pivot=not pivot
    )
    saga.sleep("cooling-off", 600)
    options |= {"setup": bank.clear, "invariant": lambda saga: bank.get("paid", 0) == (saga.state == "completed")}
    return explore_saga(saga, signals={"paid": confirm}, **options)


@pytest.mark.parametrize("pivot", [False, True])
def test_a_sound_saga_with_waits_passes_every_schedule(pivot):
    assert explore_waiting(pivot=pivot, faults=3).completed


@pytest.mark.parametrize(
    ("flaw", "schedule", "words"),
    [
        ("confirms a voided charge", {"paid": "late"}, "paid is signalled after the saga has ended"),
        ("confirms copies", {"paid": "twice"}, "paid is signalled again"),
        ("keeps an early payment", {"charge": "timeout", "paid": "early"}, "paid is signalled early"),
    ],
)
def test_it_finds_what_a_signal_at_the_wrong_time_breaks(flaw, schedule, words):
    with pytest.raises(BrokenSaga):
        explore_waiting(flaw)
    with pytest.raises(BrokenSaga, match=words):
        explore_waiting(flaw, only=schedule)


def test_a_signal_that_never_comes_turns_it_back_and_a_misspelt_one_is_refused():
    assert explore_waiting(only={"paid": "never"}).compensated == 1
    with pytest.raises(ValueError, match="no wait_for of that name"):
        Bank().explore(signals={"paid": 1})

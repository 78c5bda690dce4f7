from hypothesis import given, settings
from hypothesis import strategies as st

from seawall.durable.sagas._machine import HistoryEntry, PlannedStep, decide, ended


@st.composite
def plans(draw):
    count = draw(st.integers(1, 4))
    pivot = draw(st.integers(0, count))
    undos = [draw(st.integers(0, 2)) if number <= pivot else 0 for number in range(count)]
    return [
        PlannedStep(f"s{n}", draw(st.integers(1, 3)), undos[n], n == pivot, draw(st.booleans())) for n in range(count)
    ]


ENDS = ["done"] * 5 + ["refused", "failed", "failed", "gave_up", "postponed", "cancel"]


@settings(max_examples=400)
@given(plans(), st.lists(st.sampled_from(ENDS), max_size=25))
def test_every_saga_ends_all_done_or_all_undone(plan, script):
    history, done, maybe, undone = (), [], [], []
    for end in [*script, *["done"] * 20]:
        action = decide(plan, history)
        if action.step is None:
            break
        step = action.step
        if action.state == "stuck":
            assert action.undo or action.committed
            history += (action.entry("retried"),)
        elif end == "cancel":
            history += (HistoryEntry("cancelled"),)
            if action.committed:
                assert decide(plan, history) == action
        else:
            assert not (action.undo and any(each.pivot for each in done))
            assert action.undo or (not undone and step == plan[len(done)])
            history = ended((*history, action.entry("began")), action.entry(end))
            if end == "done":
                (undone if action.undo else done).append(step)
            elif end != "refused" and not action.undo and not step.local:
                maybe.append(step)
    if action.state == "completed":
        assert done == plan and not undone
    else:
        assert action.state == "compensated"
        assert not any(step.pivot and not step.undo_attempts for step in maybe)
        assert undone == [step for step in reversed(plan) if step.undo_attempts and step in done + maybe]


def test_five_minutes_of_postponements_are_one_entry_and_use_one_attempt():
    history = ()
    for second in range(400):
        history = ended((*history, HistoryEntry("began", step="a")), HistoryEntry("postponed", second * 1000, "a"))
    assert [(entry.kind, entry.times) for entry in history] == [("postponed", 300), ("failed", 1), ("postponed", 99)]
    assert decide([PlannedStep("a", 5, 0)], history).attempt == 2

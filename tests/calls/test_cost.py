"""`protect(cost=)`, which charges the dependency's rate limit."""

import pytest

import seawall
from seawall import Dependency


def llm(**settings):
    return Dependency("llm", timeout=60, rate_limit="600/minute", **settings)


@pytest.mark.parametrize("cost", [300, lambda prompt: len(prompt) / 4])
def test_a_call_waits_until_the_limit_has_room_for_its_cost(world, cost):
    ask = world.script(llm(), "ok", cost=cost)
    assert [ask("x" * 1199) for _ in range(3)] == ["ok"] * 3
    assert ask.starts == pytest.approx([0, 0, 30], abs=0.01)


def test_a_retry_is_charged_too(world):
    ask = world.script(llm(), ConnectionError, "ok", cost=600)
    assert ask() == "ok"
    assert ask.starts == pytest.approx([0, 60], abs=0.01)


@pytest.mark.parametrize(("cost", "error"), [(lambda: 601, ValueError), (lambda: "many", TypeError)])
def test_a_cost_that_cannot_be_paid_raises_and_holds_nothing(world, cost, error):
    dependency = llm()
    ask = world.script(dependency, "ok", cost=cost)
    with pytest.raises(error, match="cost"):
        ask()
    assert (ask.starts, dependency.stats().in_flight) == ([], 0)
    assert world.script(llm(observe_only=True), "ok", cost=cost)() == "ok"


@pytest.mark.parametrize("cost", [-1, float("nan"), "3", None])
def test_a_wrong_cost_is_refused_at_once(cost):
    with pytest.raises((TypeError, ValueError), match="cost"):
        llm().protect(idempotent=True, thread=False, cost=cost)(int)


def test_without_a_rate_limit_the_cost_is_not_worked_out(world):
    assert world.script(seawall.Dependency("llm", timeout=60), "ok", cost=lambda: 1 / 0)() == "ok"

import pytest

import seawall
from seawall import Breaker, CircuitOpen, Consecutive, Dependency
from seawall.events import OverrideChanged
from tests.calls.conftest import end_of

pytestmark = pytest.mark.usefixtures("seawall_reset")


def test_forced_open_refuses_until_it_expires(world, heard, caplog):
    billing = Dependency("billing", timeout=1)
    function, other = world.script(billing, "ok"), world.script(Dependency("stock", timeout=1), "ok")
    override = seawall.override("billing", "open", lasting=60, reason="a migration\nforged")
    refusal = end_of(function)
    assert (type(refusal), refusal.retry_after, billing.stats().state, other()) == (CircuitOpen, 5, "open", "ok")
    assert seawall.overrides() == [override]
    world.clock.sleep(60)
    assert (function(), billing.stats().state, seawall.overrides()) == ("ok", "closed", [])
    assert [event.change for event in heard(OverrideChanged)] == ["is set", "has expired"]
    assert r"override 'open' is set for 60.0 s; reason: a migration\nforged" in caplog.text


def test_forced_closed_lets_calls_through_and_leaves_the_breaker_as_it_was(world):
    billing = Dependency("billing", timeout=1, retry=None, breaker=Breaker(Consecutive(1), open_for=99))
    function = world.script(billing, ConnectionError)
    end_of(function)
    override = seawall.override("billing", "closed", lasting=60, reason="it is needed")
    assert [type(end_of(function)) for _ in range(3)] == [ConnectionError] * 3
    assert billing.stats().state == "closed"
    override.lift()
    assert isinstance(end_of(function), CircuitOpen)


def test_retries_can_be_switched_off_for_a_dependency_made_later(world):
    seawall.override("billing", "no-retry", lasting=60, reason="it is overloaded")
    function = world.script(Dependency("billing", timeout=1), ConnectionError)
    assert "an override has switched retries off" in end_of(function).__notes__[0]
    assert len(function.starts) == 1


def test_the_newest_counts_and_lifting_a_replaced_one_does_nothing(clock):
    first = seawall.override("billing", "open", lasting=60, reason="one")
    second = seawall.override("billing", "closed", lasting=60, reason="two")
    first.lift()
    assert seawall.overrides() == [second]


@pytest.mark.parametrize(
    ("action", "lasting", "reason", "words"),
    [
        ("ajar", 1, "why", "action"),
        ("open", 0, "why", "duration"),
        ("open", 1e9, "why", "7 days"),
        ("open", 1, " ", "reason"),
    ],
)
def test_an_override_needs_an_expiry_and_a_reason(action, lasting, reason, words):
    with pytest.raises(ValueError, match=words):
        seawall.override("billing", action, lasting=lasting, reason=reason)
    assert not seawall.overrides()

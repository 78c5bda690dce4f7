"""The rules that keep the two breakers apart, one attempt at a time."""

import pytest

from seawall import Breaker, Consecutive
from seawall._policies.breaker_pair import BreakerPair

FULL = 1.0


def pair(failures=1, open_for=10):
    return BreakerPair(Breaker(Consecutive(failures), open_for), FULL)


def cut_short(breakers, now, allowed):
    breakers.cut_short(breakers.start(now, allowed), now, 1.0, allowed)


def fail(breakers, now):
    breakers.failed(breakers.start(now, FULL), now, 1.0)


def succeed(breakers, now):
    breakers.succeeded(breakers.start(now, FULL), now)


@pytest.mark.parametrize("trouble", [lambda b: fail(b, 0), lambda b: cut_short(b, 0, 0.1)])
@pytest.mark.parametrize("failures", [1, 2])
def test_the_shortcut_for_healthy_calls_is_off_exactly_while_a_success_matters(trouble, failures):
    breakers = pair(failures)
    assert breakers.ignores_success and breakers.closed_tickets == breakers.start(0, FULL)
    trouble(breakers)
    assert not breakers.ignores_success
    assert (breakers.closed_tickets is None) == (failures == 1)
    succeed(breakers, 10)
    assert breakers.ignores_success and breakers.closed_tickets == breakers.start(10, FULL)


def test_closing_forgets_the_streak_and_a_closed_breaker_is_not_closed_again():
    breakers = pair(failures=2)
    fail(breakers, 0), fail(breakers, 0), succeed(breakers, 10), fail(breakers, 10)
    cut_short(breakers, 10, 0.1), succeed(breakers, 10), cut_short(breakers, 10, 0.1)
    assert [change.after for change in breakers.changes] == ["open", "half_open", "closed"]


def test_the_pause_grows_from_when_this_outage_began():
    breakers = pair(open_for="auto")
    fail(breakers, 1000)
    assert breakers.refusal(1000, FULL) == 0.5


def test_no_retry_unless_the_breaker_is_closed():
    breakers = pair()
    fail(breakers, 0)
    assert breakers.too_sick_to_retry


def test_the_main_breaker_refuses_the_impatient_too():
    breakers = pair(failures=2)
    cut_short(breakers, 0, 0.1), fail(breakers, 0), fail(breakers, 0)
    assert breakers.refusal(0, 0.1) == 10


def test_the_longest_wait_since_the_last_success_says_who_is_impatient():
    breakers = pair(failures=2)
    cut_short(breakers, 0, 0.4), cut_short(breakers, 0, 0.1)
    assert (breakers.refusal(0, 0.5), breakers.refusal(0, 0.51)) == (10, None)
    succeed(breakers, 0), cut_short(breakers, 0, 0.1), cut_short(breakers, 0, 0.1)
    assert (breakers.refusal(0, 0.125), breakers.refusal(0, 0.13)) == (10, None)


def test_a_probe_that_is_cut_short_frees_its_place_in_the_main_breaker():
    breakers = pair()
    fail(breakers, 0), cut_short(breakers, 10, 0.1)
    assert (breakers.main.state, breakers.refusal(10, FULL)) == ("half_open", None)


@pytest.mark.parametrize("end", [lambda b, tickets: b.undecided(tickets), lambda b, tickets: b.failed(tickets, 10, 1)])
def test_the_second_breaker_has_one_probe_and_only_among_the_impatient(end):
    breakers = pair(failures=2)
    cut_short(breakers, 0, 0.1), cut_short(breakers, 0, 0.1)
    breakers.start(10, FULL)
    assert (breakers.short.state, breakers.refusal(10, 0.1)) == ("open", None)
    tickets = breakers.start(10, 0.1)
    assert breakers.refusal(10, 0.1) is not None
    end(breakers, tickets)
    assert breakers.refusal(10, 0.1) is None


def test_lost_probes_are_not_remembered():
    breakers = pair()
    fail(breakers, 0)
    for second in range(10, 200, 2):
        breakers.start(second, FULL)
    assert len(breakers.main._probes) == 1

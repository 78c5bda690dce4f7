"""The meters and the table of keys, at the exact edges of their rules."""

import pytest

from seawall._policies.rate_limit.combined import algorithm_for
from seawall._policies.rate_limit.key_table import KeyTable
from seawall._policies.rate_limit.rates import SECOND, RateLimit


def take(meter, state, now, cost=1):
    return meter.decide(state, now, cost, 0, 0, True)


@pytest.mark.parametrize("algorithm", ["token_bucket", "leaky_bucket", "fixed_window", "sliding_window"])
def test_a_permit_comes_back_not_a_microsecond_early(algorithm):
    meter = algorithm_for([RateLimit("1/second", algorithm=algorithm)])
    state = take(meter, None, 0)[0]
    assert [take(meter, state, now)[1] for now in (SECOND - 1, SECOND)] == [1, 0]


def test_a_leaky_bucket_in_debt_has_nothing_left_and_no_less():
    assert take(algorithm_for([RateLimit("10/second", algorithm="leaky_bucket")]), None, 0, cost=5)[1:3] == (0, 0)


def table_after(costs, most):
    meter = algorithm_for([RateLimit("10/hour")])
    table = KeyTable(meter, most)
    added = [table.add(str(key), take(meter, None, 0, cost)[0], 0) for key, cost in enumerate(costs)]
    return table, added


def test_with_room_to_spare_even_the_lightest_use_is_remembered():
    table, _ = table_after([1] * 70, most=100)
    assert (len(table.states), table.forgotten_early) == (70, 0)


def test_a_crowded_table_forgets_no_more_than_it_must():
    table, _ = table_after([1] * 76, most=100)
    assert (len(table.states), table.forgotten_early) == (75, 1)


@pytest.mark.parametrize(("cost", "kept"), [(5, False), (6, True)])
def test_a_key_that_has_used_over_half_its_limit_is_never_forgotten(cost, kept):
    table, _ = table_after([cost] + [1] * 500, most=100)
    assert ("0" in table.states) == kept

import pytest

from seawall import Bulkhead, Retry
from seawall._policies.budget import Budget
from seawall._policies.stale import StaleResults
from seawall._util.log_quota import LogQuota


def test_the_budget_earns_each_second_once_even_if_threads_bring_times_out_of_order():
    budget = Budget(0.1)
    assert [budget.spend(now, 0) for now in [100] * 9 + [99, 100, 100.5, 101]] == [True] * 10 + [False, False, True]


def test_retry_after_does_not_shorten_the_backoff():
    assert Retry(base=1, jitter=None).backoff(1, 0.0, retry_after=0) == 1


def test_room_for_a_billion_attempts_is_worked_out_at_once():
    assert Retry(attempts=10**9, base=5)._room_for_waits() == pytest.approx(5e9)


def test_with_no_queue_there_is_no_wait():
    assert Bulkhead(queue=0)._longest_wait(1) == 0


def test_expired_results_are_let_go():
    results = StaleResults(keep_for=10, most=100)
    for second in range(50):
        results.put(second, ("result",), second, second)
    assert len(results._results) == 11


def test_the_log_quota_forgets_groups_past_its_bound():
    quota = LogQuota()
    for group in range(10_000):
        quota.take(group, 0)
    assert len(quota._groups) <= 4096


def test_a_new_group_does_not_renew_anothers_quota():
    quota = LogQuota()
    assert [(quota.take(number, 0), quota.take("outage", 0))[1] for number in range(7)] == [0] * 5 + [None] * 2


def test_a_refreshed_result_is_the_last_to_go():
    results = StaleResults(keep_for=10, most=2)
    for key in "abac":
        results.put(key, (key,), 0, 0)
    assert [results.get(key, 0) for key in "abc"] == [("a",), None, ("c",)]


def test_only_a_withdrawal_keeps_an_older_answer_out_and_never_a_newer_one():
    results = StaleResults(keep_for=10, most=2)
    results.put("a", None, 1, 1)
    results.put("a", ("asked after",), 2, 3)
    assert results.get("a", 3) == ("asked after",)
    results.put("a", ("slow",), 2, 4)
    assert results.get("a", 4) == ("slow",)

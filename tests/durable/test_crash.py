import pytest

from tests.durable import crash, failover


@pytest.mark.long
def test_nothing_is_lost_doubled_or_reordered_by_crashes(kind, tmp_path):
    wrong, facts = crash.run(kind, tmp_path, messages=300, rounds=1, seed=4)
    assert not any(wrong.values()), f"{wrong}, {facts}"
    assert facts["committed"] > 200


@pytest.mark.long
def test_nothing_is_lost_doubled_or_reordered_by_a_failover(tmp_path):
    wrong, facts = failover.run(tmp_path, messages=3000, rounds=1, seed=4)
    assert not any(wrong.values()), (wrong, facts)
    assert facts["committed"] >= 2000


def test_the_audit_sees_each_kind_of_fault():
    wrong = crash.audit(committed=[1, 2, 41, 81], sent=[1, 5], booked=[41, 1, 81, 81], rolled_back={5})
    assert list(wrong.values()) == [1, 1, 1, 1]

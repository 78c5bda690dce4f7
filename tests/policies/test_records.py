"""Settings, snapshots and events as a user's code meets them: compared, hashed, copied and pickled."""

import copy
import dataclasses
import functools
import pickle

import pytest

import seawall
from seawall import Breaker, Bulkhead, Consecutive, Dependency, Fallback, Pool, RateLimit, Retry
from seawall.events import Refused


def pickled(value):
    return pickle.loads(pickle.dumps(value))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
@pytest.mark.parametrize(
    "record", [Retry(2), Breaker(Consecutive(3)), Bulkhead(4), RateLimit("5/s"), Pool(6), Refused("a", "b", "c")]
)
def test_a_duplicate_is_equal(record, duplicate):
    assert {record: "found"}[duplicate(record)] == "found"


def test_records_differ_by_value_and_by_type():
    assert Retry(2) != Retry(3)
    assert seawall.FailureCount(5) != Consecutive(5) != 5


def test_settings_cannot_be_changed():
    with pytest.raises(dataclasses.FrozenInstanceError, match="make a new Retry"):
        Retry().attempts = 9


def test_replacing_a_field_with_itself_changes_nothing(seawall_reset):
    override = seawall.override("billing", "open", lasting=5, reason="a test")
    same = dataclasses.replace(override, reason="a test")
    assert (same, hash(same), repr(same)) == (override, hash(override), repr(override))


def test_a_misspelt_field_is_refused():
    with pytest.raises(TypeError, match="'stat'"):
        dataclasses.replace(Dependency("billing", timeout=1).stats(), stat="open")


def test_a_missing_field_is_refused():
    with pytest.raises(TypeError, match="'state'"):
        type(Dependency("billing", timeout=1).stats())(name="billing")


def test_what_a_subclass_caches_is_no_field():
    class Ours(Retry):
        @functools.cached_property
        def waits(self):
            return [self.base]

    used = Ours()
    assert used.waits and (used, hash(used), repr(used)) == (Ours(), hash(Ours()), repr(Ours()))


def test_a_fallback_is_hashable_whatever_its_default():
    fallback = Fallback(default=[])
    assert {fallback: "found"}[fallback] == "found"


@pytest.mark.parametrize("duplicate", [copy.deepcopy, pickled])
def test_a_duplicate_of_a_fallback_answers_as_it_does(duplicate):
    def down():
        raise ConnectionError

    billing, fallback = Dependency("billing", timeout=1, retry=None), duplicate(Fallback(call=list))
    assert billing.call(down, idempotent=True, thread=False, fallback=fallback) == []

import pytest

from tests.durable.protocol_model import RULES, Setting, Violation, explore

# What goes wrong without each rule, and the least that shows it.
WITHOUT = {
    "no overtaking in the outbox": ("reordered", Setting("ab")),
    "no overtaking of a new row": ("reordered", Setting("ab")),
    "lease at once only when caught up": ("reordered", Setting("ab")),
    "one head": ("two heads", Setting("ab", publishers_take_turns=False)),
    "lock the head to get behind it": ("left behind no head", Setting("ab")),
    "find the successor under the lock": ("left behind no head", Setting("ab")),
    "check the lease to commit": ("reordered", Setting("ab", faults=2)),
    "write a deduplication record": ("doubled", Setting("aa")),
}


@pytest.mark.parametrize(
    "setting",
    [
        Setting("aba", faults=2),
        Setting("abc"),  # the least in which the order of a batch behind a head shows
        Setting("ab", workers=3),
        Setting("ab", faults=2, publishers_take_turns=False),
    ],
)
def test_no_interleaving_loses_doubles_reorders_or_strands_a_message(setting):
    assert explore(setting) > 5000


@pytest.mark.parametrize("rule", sorted(RULES))
def test_each_rule_is_needed(rule):
    fault, setting = WITHOUT[rule]
    with pytest.raises(Violation, match=fault):
        explore(setting._replace(rules=RULES - {rule}))

"""One quick scenario of each kind from `python -m benchmarks.gauntlet`, held to the same targets."""

import pytest

from benchmarks.gauntlet.scenarios import SCENARIOS
from benchmarks.gauntlet.simulation import run, with_seawall

BY_NAME = {scenario.name: scenario for scenario in SCENARIOS}


@pytest.mark.parametrize(
    "name",
    [
        "restart of 2 s, 80/s",
        "restart of 2 s, slow calls",
        "brownout to 40/s of 80/s",
        "quota, burst of 300",
        "quota by the minute, 20 workers",
        "one replica of three dead",
        "one user gets 503, 90% of calls",
        "outage, hung, 20 rare endpoints",
        "sheds above 40/s of 80/s",
        "14 times slower after a restart",
    ],
)
def test_the_defaults_meet_the_target(name):
    score = run(BY_NAME[name], with_seawall, seeds=[1])
    assert not BY_NAME[name].target.missed_by(score), score

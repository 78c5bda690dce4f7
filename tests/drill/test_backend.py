"""The dependency does what the drill says of it."""

import asyncio

import pytest

from seawall._drill.backend import SimulatedBackend
from seawall.testing import in_virtual_time


@in_virtual_time
async def answers(fault, arrivals):
    """The status and the time of each answer, with the fault lasting from 1 s to 2 s."""
    loop = asyncio.get_running_loop()
    zero = loop.time()
    backend = SimulatedBackend(100, 0.05, clock=lambda: loop.time() - zero)
    backend.plan_fault(fault, 1, 2)

    async def request(at):
        await asyncio.sleep(at)
        sent = []

        async def send(message):
            sent.append(message)

        await backend({}, None, send)
        return sent[0]["status"], round(loop.time() - zero, 3)

    results = await asyncio.gather(*map(request, arrivals))
    assert backend.arrivals == pytest.approx(arrivals, abs=0.01)
    return sorted(results, key=lambda result: result[1])


def test_it_serves_its_capacity_and_no_more():
    assert answers("none", [0] * 300) == [(200, pytest.approx(0.05 + n / 100, abs=0.002)) for n in range(300)]


@pytest.mark.parametrize(
    ("fault", "expected"),
    [
        ("slow", [(200, 0.55), (200, 2.0), (200, 2.1), (200, 3.05)]),
        ("outage", [(200, 0.55), (503, 1.5), (503, 1.5), (200, 3.05)]),
        ("blip", [(200, 0.55), (503, 1.5), (503, 1.5), (200, 3.05)]),
        ("brownout", [(200, 0.55), (200, 1.55), (200, 1.57), (200, 3.05)]),
        ("hang", [(200, 0.55), (200, 2.05), (200, 2.06), (200, 3.05)]),
    ],
)
def test_a_fault_begins_and_ends_on_cue(fault, expected):
    assert answers(fault, [0.5, 1.5, 1.5, 3]) == expected


def test_flaky_fails_about_one_in_ten():
    statuses = [status for status, _ in answers("flaky", [1.5] * 1000)]
    assert 80 <= statuses.count(503) <= 120


def test_a_quota_serves_its_rate_and_one_burst():
    statuses = [status for status, _ in answers("quota", [1 + n / 200 for n in range(200)])]
    assert (statuses.count(200), statuses.count(429)) == (pytest.approx(60, abs=1), pytest.approx(140, abs=1))

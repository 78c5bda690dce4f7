"""Observe-only mode and scripted faults, through both clients."""

import pytest
from grpc import StatusCode

import seawall
from seawall.testing import faults
from tests.grpc.clients import fails


async def test_observing_cuts_and_refuses_nothing_and_sends_only_the_stubs_deadline(connect, backend):
    client = connect(timeout=0.01, observe_only=True)
    assert await client.call("slow", timeout=500) == b"done"
    assert await client.all(client.stream("slow")) == [b"done", b"more"]
    with seawall.deadline(0), seawall.Trail() as trail:
        assert await client.call("degraded") == b"done"
    own, *none = backend.time_remaining
    assert 400 < own < 510 and min(none) > 1e9
    assert (client.dependency.stats().would_have, trail.degraded) == ({"cut_short": 2, "refuse": 1}, set())
    await client.slots_are_free()


async def test_observing_retries_nothing_and_leaves_errors_as_they_are(connect, backend):
    client = connect(observe_only=True)
    with fails(StatusCode.UNAVAILABLE) as unavailable:
        await client.call("UNAVAILABLE")
    assert (backend.seen, client.dependency.stats().would_have) == (1, {"retry": 1})
    with fails(StatusCode.DEADLINE_EXCEEDED) as late:
        await client.call("hang", timeout=0.05)
    for error in unavailable.value, late.value:
        assert not isinstance(error, seawall.SeawallError) and not hasattr(error, "__notes__")


async def test_scripted_faults_are_grpc_errors_and_follow_the_same_rules(connect, backend):
    client = connect()
    with faults(client.dependency, "fail", "ok", "fail") as script:
        assert await client.call("ok") == b"done"
        with fails(StatusCode.UNAVAILABLE) as caught:
            await client.call("ok", "Pay")
    assert (len(script.attempts), backend.seen, seawall.outcome_unknown(caught.value)) == (3, 1, True)
    with faults(client.dependency, "hang"), seawall.deadline(0.05), fails(StatusCode.DEADLINE_EXCEEDED):
        await client.call("ok", "Pay")


@pytest.mark.parametrize("fault", ["fail", "commit_then_time_out"])
async def test_a_stream_that_meets_a_scripted_fault_frees_its_slot(connect, fault):
    client = connect(timeout=0.2, idempotent=False)
    with faults(client.dependency, then=fault):
        stream = client.stream("ok|hang")
        with fails(StatusCode.UNAVAILABLE if fault == "fail" else StatusCode.DEADLINE_EXCEEDED):
            await client.next(stream)
    del stream
    await client.slots_are_free()

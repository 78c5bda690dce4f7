"""What the operator is told about calls when observing."""

import threading
import urllib.request

import pytest
import requests
import urllib3

from tests.auto.support import in_a_task, stats_of, with_requests
from tests.support.http_server import reply
from tests.support.processes import wait_until

LONG = 60


def test_observing_tells_of_a_hung_call_while_it_still_hangs(protect, server, capsys):
    protect(timeout=2, observe_only=True)
    may_answer, printed = threading.Event(), []
    server.script(lambda request: may_answer.wait(LONG) and reply()(request))

    def was_told():
        printed.append(capsys.readouterr().err)
        return "a call is still waiting, and would be cut now, unless data is flowing" in "".join(printed)

    # A task's limit starts with its call, however long a busy machine takes to get there.
    caller = threading.Thread(target=in_a_task, args=[lambda: with_requests("GET", server.url)])
    caller.start()
    try:
        wait_until(was_told, timeout=20)
    finally:
        may_answer.set()
        caller.join()


@pytest.mark.parametrize(
    ("get", "would_have"),
    [
        (lambda url: requests.get(url, timeout=(5, None)), {"cut_short": 1}),
        (lambda url: requests.get(url, timeout=9 * LONG), {}),
        (lambda url: urllib3.PoolManager(timeout=urllib3.Timeout(total=9 * LONG)).request("GET", url), {}),
        (lambda url: urllib.request.urlopen(url).close(), {"cut_short": 1}),
        (lambda url: urllib.request.urlopen(url, timeout=9 * LONG).close(), {}),
    ],
)
def test_observing_knows_that_a_tasks_call_keeps_its_own_timeout(protect, server, time_travel, get, would_have):
    protect(timeout=LONG, observe_only=True)
    server.script(lambda request: time_travel.skip(2 * LONG) or reply()(request))
    in_a_task(lambda: get(server.url))
    assert stats_of(server).would_have == would_have

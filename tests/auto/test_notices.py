"""What the operator is told about calls when observing."""

import socket
import threading
import urllib.request
from unittest.mock import Mock

import pytest
import requests
import urllib3

from seawall._util import watchdog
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


@pytest.mark.parametrize(("pause", "would_have"), [(0.6 * LONG, {}), (1.2 * LONG, {"cut_short": 1})])
def test_observing_reports_a_tasks_long_upload_only_if_it_stalls(protect, server, time_travel, pause, would_have):
    # It is more than the sockets' buffers hold, so the client has sent some of it between any two pauses.
    part = 2**25
    server.socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**17)

    def read_slowly(request):
        unread = int(request.headers["Content-Length"])
        for _ in range(2):
            time_travel.skip(pause)
            unread -= len(request.sock.recv(part, socket.MSG_WAITALL))
        request.headers.replace_header("Content-Length", unread)

    protect(timeout=LONG, observe_only=True)
    server.before_body = read_slowly
    assert in_a_task(lambda: requests.post(server.url, data=bytes(3 * part)).content) == b"ok"
    assert stats_of(server).would_have == would_have


def test_observing_starts_a_tasks_wait_anew_when_data_flows(protect, server, monkeypatch):
    timers = []
    monkeypatch.setattr(watchdog, "later", lambda seconds, action: timers.append(Mock()) or timers[-1])
    protect(timeout=LONG, observe_only=True)
    in_a_task(lambda: with_requests("GET", server.url))
    assert len(timers) > 1 and [cancel.call_count for cancel in timers] == [1] * len(timers)


def test_observing_knows_that_a_sockets_default_timeout_is_the_clients_own(protect, server, time_travel):
    protect(timeout=LONG, observe_only=True)
    socket.setdefaulttimeout(9 * LONG)
    try:
        server.script(lambda request: time_travel.skip(2 * LONG) or reply()(request))
        in_a_task(lambda: urllib.request.urlopen(server.url).close())
    finally:
        socket.setdefaulttimeout(None)
    assert stats_of(server).would_have == {}

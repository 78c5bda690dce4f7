"""A `CurlMulti` that caps its connections. Its transfers are bounded, and none is cut for having waited its turn."""

import celery
import pycurl
import pytest

from tests.auto.support import serve
from tests.support.http_server import hang, reply

CAPS = pycurl.M_MAX_TOTAL_CONNECTIONS, pycurl.M_MAX_HOST_CONNECTIONS
TIMED_OUT = pycurl.E_OPERATION_TIMEDOUT


def transfer(url, methods, cap=CAPS[0], is_capped_first=True):
    """Send the requests through one connection. Returns the error code of each, or 0."""
    multi, handles = pycurl.CurlMulti(), [pycurl.Curl() for _ in methods]
    multi.setopt(cap, int(is_capped_first))
    for handle, method in zip(handles, methods, strict=True):
        handle.setopt(pycurl.URL, url)
        handle.setopt(pycurl.CUSTOMREQUEST, method)
        handle.setopt(pycurl.WRITEFUNCTION, len)
        multi.add_handle(handle)
    if not is_capped_first:
        multi.setopt(cap, 1)
    while multi.perform()[1]:
        multi.select(0.01)
    codes = {handle: code for handle, code, _ in multi.info_read()[2]}
    return [codes.get(handle, 0) for handle in handles]


@pytest.mark.parametrize("cap", CAPS)
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_transfers_to_a_hung_host_end(protected, server, method, cap, time_travel):
    time_travel.freeze()  # or the deadline could pass before the transfers begin
    server.script(hang)
    served = serve(lambda: transfer(server.url, [method] * 3, cap))
    assert (served.result, served.seconds < 10) == ([TIMED_OUT] * 3, True)


def test_a_transfer_in_a_celery_task_ends_after_silence(protected, server):
    server.script(hang)

    @celery.Celery(set_as_current=False).task(shared=False)
    def job():
        return transfer(server.url, ["GET"])

    assert job.apply(throw=True).get() == [TIMED_OUT]


@pytest.mark.parametrize("is_capped_first", [True, False])
def test_a_write_that_waits_behind_a_hung_one_is_still_sent(protect, server, is_capped_first):
    protect(timeout=3)
    server.script(hang, reply(after=0.5))
    # The reads were added under the deadline, which the write after them has lifted.
    served = serve(lambda: transfer(server.url, ["GET", "GET", "POST"], is_capped_first=is_capped_first))
    assert served.result == [TIMED_OUT, 0, 0]


def test_outside_a_request_nothing_is_cut(protected, server):
    server.script(reply(after=1.5), reply())
    assert transfer(server.url, ["POST"] * 3) == [0, 0, 0]

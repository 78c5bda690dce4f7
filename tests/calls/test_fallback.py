import asyncio
import contextvars
import dataclasses
import threading

import httpx
import httpx2
import pytest

import seawall
import seawall.httpx2
from seawall import Dependency, Fallback
from seawall.events import FellBack
from seawall.testing import faults, in_virtual_time
from tests.calls.conftest import HANG, After, end_of


@pytest.fixture(autouse=True)
def trail():
    with seawall.Trail() as trail:
        yield trail


def recs():
    return Dependency("recs", timeout=1, retry=None)


def by_sku(**options):
    return Fallback(stale_for=60, key=lambda sku: sku, **options)


def test_stale_comes_first_then_the_default(world, heard):
    function = world.script(recs(), ["hat"], ConnectionError, fallback=by_sku(default=[]))
    assert (function("a"), seawall.degraded()) == (["hat"], set())
    assert (function("a"), function("b"), seawall.degraded()) == (["hat"], [], {"recs"})
    world.clock.sleep(61)
    assert function("a") == []
    assert [event.source for event in heard(FellBack)] == ["stale", "default", "default"]


def test_with_nothing_to_offer_the_error_stands(world):
    assert isinstance(end_of(world.script(recs(), ConnectionError, fallback=by_sku()), "a"), ConnectionError)
    assert not seawall.degraded()


def test_results_are_copied_in_and_out(world):
    function = world.script(recs(), [["hat"]], ConnectionError, fallback=by_sku(default=[[]]))
    for sku in "aab":
        function(sku)[0].append("changed")
    assert (function("a"), function("b")) == ([["hat"]], [[]])


def test_none_is_a_result_and_a_default(world):
    assert world.script(recs(), ConnectionError, fallback=Fallback(default=None))() is None
    function = world.script(recs(), None, ConnectionError, fallback=by_sku(default="default"))
    assert (function("a"), function("a")) == (None, None)


def test_stale_results_are_bounded(world):
    function = world.script(recs(), 1, 2, 3, ConnectionError, fallback=by_sku(default=0, max_entries=2))
    assert [function(sku) for sku in "abcabc"] == [1, 2, 3, 0, 2, 3]


def test_two_functions_never_share_a_stale_result(world):
    dependency, fallback = recs(), by_sku(default="default")
    world.script(dependency, "salary", fallback=fallback)("a")
    assert world.script(dependency, ConnectionError, fallback=fallback)("a") == "default"


def test_a_refusal_by_the_dependency_removes_the_stale_result(world):
    function = world.script(recs(), "secret", httpx.Response(403), ConnectionError, fallback=by_sku(default="none"))
    assert (function("a"), function("a").status_code, function("a")) == ("secret", 403, "none")


def test_a_result_that_cannot_be_copied_is_still_returned(world, caplog):
    lock = threading.Lock()
    assert world.script(recs(), lock, fallback=by_sku())("a") is lock
    assert "cannot be copied" in caplog.text


@pytest.mark.parametrize("end", [HANG, httpx.Response(500), httpx.Response(429), seawall.CircuitOpen()])
def test_any_failure_of_the_dependency_falls_back(world, end):
    assert world.script(recs(), end, fallback=Fallback(call=str.upper))("a") == "A"


@pytest.mark.parametrize("end", [KeyError("a bug"), httpx.Response(404)])
def test_a_bug_or_a_4xx_never_falls_back(world, end):
    assert end_of(world.script(recs(), end, fallback=Fallback(default=[]))) is end


def test_it_is_logged_with_the_error_and_counted(world, caplog):
    dependency = recs()
    world.script(dependency, ConnectionResetError("gone"), fallback=Fallback(default=[]))()
    assert "answered with its default after ConnectionResetError: gone" in caplog.text
    assert dependency.stats().fallbacks == 1


@pytest.mark.parametrize("fallback", [Fallback(default=None), by_sku()])
def test_a_write_cannot_be_faked(world, fallback):
    with pytest.raises(ValueError, match="write that did not happen"):
        world.script(recs(), "ok", idempotent=False, fallback=fallback)


def test_a_write_falls_back_only_if_it_did_not_happen(world):
    def charge(end, fault="ok", **options):
        dependency, fallback = recs(), Fallback(call=lambda: "second provider", **options)
        with faults(dependency, fault):
            return end_of(world.script(dependency, end, idempotent=False, fallback=fallback))

    assert charge("charged", fault="refuse") == "second provider"
    assert "the write may have happened" in charge(HANG).__notes__[-1]
    assert charge(HANG, even_if_unknown=True) == "second provider"


def test_a_result_built_on_a_stand_in_is_not_kept_as_fresh(world):
    inner = world.script(recs(), ConnectionError, fallback=Fallback(default="stand-in"))
    steps = [inner, lambda: (_ for _ in ()).throw(ConnectionError())]
    page = Dependency("page", timeout=9, retry=None)
    outer = page.protect(idempotent=True, thread=False, fallback=by_sku(default="none"))(lambda sku: steps.pop(0)())
    assert (outer("a"), seawall.degraded(), outer("a")) == ("stand-in", {"recs"}, "none")


@in_virtual_time
async def test_an_async_fallback_is_awaited_and_marks_reach_the_request_from_its_tasks():
    function = recs().protect(idempotent=True, fallback=Fallback(call=lambda _: asyncio.sleep(0, "spare")))(
        asyncio.sleep
    )

    async def request(delay):
        with seawall.Trail():
            return await asyncio.gather(function(delay)), seawall.degraded()

    assert await asyncio.gather(request(9), request(0)) == [(["spare"], {"recs"}), ([None], set())]


def test_outside_any_request_the_mark_stays_with_the_caller(clock):
    inner = recs().protect(idempotent=True, thread=True, fallback=Fallback(default=0))(lambda: clock.sleep(2))

    def script():
        Dependency("page", timeout=9).call(inner, idempotent=True, thread=True)
        return seawall.degraded()

    assert contextvars.Context().run(script) == {"recs"}
    assert not seawall.degraded()
    clock.sleep(2)


def test_a_slow_answer_from_before_a_refusal_is_not_kept(world):
    fallback = Fallback(stale_for=60, key=lambda: 1, default="none")
    function = world.script(recs(), After(0.5, "secret"), httpx.Response(403), ConnectionError, fallback=fallback)
    world.together(function, 2, gap=0.1)
    assert function() == "none"


def test_call_serves_stale_results_with_a_fallback_written_in_place(clock):
    dependency, ends = recs(), [ConnectionError(), "hat"]

    def fetch(sku):
        if isinstance(end := ends.pop(), Exception):
            raise end
        return end

    assert [dependency.call(fetch, "a", idempotent=True, thread=False, fallback=by_sku()) for _ in "12"] == ["hat"] * 2
    with pytest.raises(TypeError, match="a new one each time"):
        dependency.call(lambda sku: sku, "a", idempotent=True, thread=False, fallback=by_sku())


def test_an_error_that_is_frozen_passes_as_it_is(clock):
    @dataclasses.dataclass(frozen=True)
    class Declined(Exception):
        code: int

    def charge():
        raise Declined(7)

    assert end_of(recs().protect(idempotent=True, thread=True, fallback=Fallback(default=0))(charge)) == Declined(7)


@pytest.mark.parametrize("same", [True, False])
def test_the_body_of_a_failed_answer_is_not_kept_as_a_good_result(clock, same):
    prices, answers = recs(), [httpx2.Response(200, json=5), httpx2.Response(503, json="down")]

    def serve(request):
        if not answers:
            raise httpx2.ConnectError("refused")
        return answers.pop(0)

    client = seawall.httpx2.Client(prices if same else recs(), transport=httpx2.MockTransport(serve))
    price = prices.protect(idempotent=True, thread=False, fallback=by_sku())(lambda sku: client.get("http://p/").json())
    assert [price("hat") for _ in range(3)] == [5, "down", 5]

import asyncio
import io
import logging
import threading
import time

import httpx
import pytest
from asgiref.sync import async_to_sync, sync_to_async
from django.core import checks
from django.core.cache import cache
from django.core.exceptions import ImproperlyConfigured
from django.core.handlers.asgi import ASGIHandler
from django.http import HttpResponse, JsonResponse, StreamingHttpResponse
from django.test import AsyncClient, Client, override_settings
from django.views.decorators.cache import cache_page

import seawall
import seawall.django
from seawall.django import EXEMPT, Middleware, Route, Shed
from tests.django.site import second_database, serving
from tests.support.processes import wait_until


@pytest.fixture(params=["wsgi", "asgi"])
def ask(request):
    """Its client loads the middleware at the first request, and keeps it."""
    client = (Client if request.param == "wsgi" else AsyncClient)(raise_request_exception=False)

    async def awaited(*args, **options):
        return await client.generic(*args, **options)

    send = client.generic if request.param == "wsgi" else async_to_sync(awaited)
    return lambda path="/", method="GET", **headers: send(method, path, headers=headers)


def time_left(request):
    return JsonResponse({"left": seawall.time_left()})


async def async_time_left(request):
    return time_left(request)


def refused(**options):
    @seawall.Dependency("billing", timeout=1, retry=None).protect(idempotent=True, thread=False, **options)
    def call():
        raise ConnectionRefusedError("secret host")

    return call()


@pytest.mark.parametrize("view", [time_left, async_time_left])
def test_a_view_has_the_deadline_which_a_header_can_only_shorten(ask, view):
    with serving(view, ROUTES={"/free": EXEMPT, "/long": Route(timeout=100)}):
        assert 10 < ask().json()["left"] <= 20
        assert ask(x_request_timeout_ms="5000").json()["left"] <= 5
        assert ask(x_request_timeout_ms="90000").json()["left"] <= 20
        assert ask(method="POST", x_request_timeout_ms="5000").json()["left"] > 10
        assert ask(x_request_timeout_ms="0").json()["reason"] == "expired"
    assert seawall.time_left() is None


def test_routes_have_their_own_settings(ask):
    with serving(time_left, ROUTES={"/free": EXEMPT, "/long": Route(timeout=100)}):
        assert ask("/free").json()["left"] is None
        assert ask("/long").json()["left"] > 50


def cors(get_response):
    def middleware(request):
        if request.path == "/session":
            refused()
        response = get_response(request)
        response["Access-Control-Allow-Origin"] = "*"
        return response

    return middleware


@pytest.mark.parametrize("path", ["/", "/session"])
def test_a_dependencys_failure_in_a_view_or_a_middleware_is_503(ask, path):
    with serving(lambda request: refused(), [f"{__name__}.cors"]):
        response = ask(path)
    assert (response.status_code, response.json()["reason"]) == (503, "dependency_unavailable")
    assert response["X-Should-Retry"] == "false" and b"secret" not in response.content
    assert path == "/session" or response["Access-Control-Allow-Origin"] == "*"


def logged_by_django(caplog):
    return [record.status_code for record in caplog.records if record.name == "django.request"]


@pytest.mark.parametrize("path", ["/", "/session"])
@pytest.mark.parametrize("observing", [False, True])
def test_django_logs_a_dependencys_failure_only_if_seawall_does_not_answer_it(ask, caplog, path, observing):
    with serving(lambda request: refused(), [f"{__name__}.cors"], OBSERVE_ONLY=observing):
        assert ask(path).status_code == (500 if observing else 503)
    assert logged_by_django(caplog) == ([500] if observing else [])


def test_a_failure_in_a_middleware_further_out_is_still_djangos_to_log(ask, caplog):
    with serving(time_left), override_settings(MIDDLEWARE=[f"{__name__}.cors", "seawall.django.Middleware"]):
        assert ask("/session").status_code == 500
    assert logged_by_django(caplog) == [500]


def test_a_bug_is_still_djangos_500(ask, caplog):
    with serving(lambda request: 1 / 0):
        response = ask()
    assert response.status_code == 500 and "X-Should-Retry" not in response
    assert logged_by_django(caplog) == [500]


def test_a_degraded_response_is_marked_and_keeps_its_cookies(ask):
    def view(request):
        response = JsonResponse(refused(fallback=seawall.Fallback(default={})), headers={"ETag": '"1"'})
        response.set_cookie("basket", "7")
        return response

    with serving(view):
        response = ask()
    assert (response["X-Degraded"], response["Cache-Control"]) == ("billing", "no-store")
    assert "ETag" not in response and response.cookies["basket"].value == "7"


@pytest.mark.parametrize("whole_site", [False, True])
def test_djangos_cache_keeps_no_degraded_page(ask, whole_site):
    pages = iter([lambda: refused(fallback=seawall.Fallback(default="stand-in")), lambda: "fresh"])

    def view(request):
        return HttpResponse(next(pages)())

    cache.clear()
    caching = [f"django.middleware.cache.{name}CacheMiddleware" for name in ("Update", "FetchFrom")]
    with serving(view, caching) if whole_site else serving(cache_page(60)(view)):
        assert [ask().text for _ in range(3)] == ["stand-in", "fresh", "fresh"]


def api_key(request):
    return request.headers.get("X-API-Key")


def test_each_client_has_its_rate_limit(ask):
    with serving(time_left, RATE_LIMIT="1/minute", KEY=f"{__name__}.api_key"):
        first, second, other = ask(x_api_key="a"), ask(x_api_key="a"), ask(x_api_key="b")
    assert [each.status_code for each in (first, second, other)] == [200, 429, 200]
    assert "RateLimit" in first and "Retry-After" in second


def test_a_stream_holds_its_slot_and_shedding_mails_nobody(caplog):
    client = Client()
    with serving(lambda request: StreamingHttpResponse([b"a"]), TIMEOUT=0.3, SHED=Shed(limit=1)):
        stream = client.get("/")
        with caplog.at_level(logging.WARNING):
            assert client.get("/").json()["reason"] == "overloaded"
        assert list(stream.streaming_content) == [b"a"]
        assert client.get("/").status_code == 200
    assert not [record for record in caplog.records if record.name == "django.request"]


@pytest.mark.filterwarnings("ignore:StreamingHttpResponse must consume")
@pytest.mark.parametrize("is_async", [True, False])
@pytest.mark.parametrize("divisor", [1, 0], ids=["whole", "broken"])
async def test_a_stream_gives_its_slot_back_once_under_asgi(heard, is_async, divisor):
    def chunks():
        yield b"%d" % (1 // divisor)

    async def async_chunks():
        for chunk in chunks():
            yield chunk

    def view(request):
        return StreamingHttpResponse(async_chunks() if is_async else chunks()) if request.GET else HttpResponse()

    with serving(view, SHED=Shed(limit=1, queue=0)):
        transport = httpx.ASGITransport(ASGIHandler(), raise_app_exceptions=False)
        async with httpx.AsyncClient(transport=transport, base_url="http://testserver") as client:
            assert (await client.get("/?stream")).content == b"1" * divisor
            assert (await client.get("/")).status_code == 200
    assert [type(event).__name__ for event in heard].count("RequestEnded") == 2


async def test_only_a_safe_method_is_cancelled_at_the_deadline():
    async def view(request):
        await asyncio.sleep(30 if request.method == "GET" else 0.3)
        return HttpResponse()

    with serving(view, TIMEOUT=0.1):
        assert (await AsyncClient().get("/")).status_code == 504
        assert (await AsyncClient().post("/")).status_code == 200


@pytest.mark.parametrize("is_async", [False, True])
async def test_the_thread_of_a_cancelled_view_keeps_its_deadline(is_async):
    answered, seen = threading.Event(), []

    def view(request):
        answered.wait(30)
        seen.append(seawall.time_left())
        return HttpResponse()

    async def async_view(request):
        return await sync_to_async(view)(request)

    with serving(async_view if is_async else view, TIMEOUT=2):
        assert (await AsyncClient().get("/")).status_code == 504
    answered.set()
    assert await asyncio.to_thread(wait_until, lambda: seen) == [0]


def test_probes_come_before_the_host_check_and_any_limit(ask):
    common = ["django.middleware.common.CommonMiddleware"]
    with serving(time_left, common, HEALTH=True, RATE_LIMIT="1/minute", KEY=api_key):
        with override_settings(ALLOWED_HOSTS=["shop.example"]):
            assert ask().status_code == 400
            assert [ask("/health/live").status_code for _ in range(3)] == [200] * 3
        assert "database" in ask("/health/ready").json()["checks"]
        seawall.django.health.drain()
        assert ask("/health/ready").status_code == 503


def test_databases_that_share_a_dependency_are_each_reported(tmp_path):
    shared = dict.fromkeys(["default", "second"], seawall.Dependency("db", timeout=5))
    with second_database(tmp_path), serving(time_left, HEALTH=True, DATABASES=shared):
        assert list(Client().get("/health").json()["checks"]) == ["database", "database-second"]


def test_without_health_the_paths_are_the_projects(ask):
    with serving(time_left):
        assert "left" in ask("/health").json()


@pytest.mark.parametrize(
    ("setting", "complaint"),
    [
        ({"TIMOUT": 2}, "'TIMOUT': did you mean 'TIMEOUT'"),
        ({"timeout": 2}, "did you mean 'TIMEOUT'"),
        ({"TIMEOUT": 2, 7: 1}, "the known ones are"),
        ({}, "needs SEAWALL"),
        (2.0, "must be a dict"),
        ({"TIMEOUT": -1}, "SEAWALL: timeout"),
        ({"TIMEOUT": 2, "RATE_LIMIT": "1/minute"}, "key"),
        ({"TIMEOUT": 2, "KEY": "shop.nowhere"}, "'shop.nowhere', which cannot be imported"),
        ({"TIMEOUT": 2, "HEALTH": 1}, "must be True"),
        ({"TIMEOUT": 2, "HEALTH": True, "DATABASES": {"defualt": None}}, "did you mean 'default'"),
        ({"TIMEOUT": 2, "HEALTH": True, "DATABASES": {"default": 2}}, "seawall.Dependency"),
    ],
)
def test_a_wrong_setting_is_named(setting, complaint):
    with override_settings(SEAWALL=setting), pytest.raises(ImproperlyConfigured, match=complaint):
        Middleware(time_left)


def test_the_system_checks():
    assert checks.run_checks() == []
    with override_settings(MIDDLEWARE=[]):
        assert [each.id for each in checks.run_checks()] == ["seawall.W001"]
    with override_settings(SEAWALL={"TIMEOUT": "soon"}):
        assert [each.id for each in checks.run_checks()] == ["seawall.E001"]


def test_observing_changes_no_request(ask):
    def view(request):
        return refused() if request.path == "/failing" else time_left(request)

    with serving(view, OBSERVE_ONLY=True, RATE_LIMIT="1/minute", KEY=api_key):
        assert [ask(x_api_key="a").json() for _ in range(2)] == [{"left": None}] * 2
        assert ask("/failing").status_code == 500


def test_a_slow_upload_does_not_use_up_the_deadline():
    class Slow(io.BytesIO):
        def read(self, size):
            time.sleep(0.3)
            return super().read(size)

    def view(request):
        before = seawall.time_left()
        return JsonResponse({"body": request.body.decode(), "spent": before - seawall.time_left()})

    with serving(view):
        seen = Client().post("/", "body", "text/plain", **{"wsgi.input": Slow(b"body")}).json()
    assert seen["body"] == "body" and seen["spent"] < 0.25

"""FastAPI applications whose own settings and middlewares stand between ours and the handler."""

import pytest
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from fastapi.testclient import TestClient
from starlette.middleware.gzip import GZipMiddleware

import seawall
from seawall.asgi import Middleware, Route


@pytest.mark.parametrize("added", [True, False], ids=["added", "wrapped"])
@pytest.mark.parametrize("method", ["GET", "POST"])
def test_behind_an_http_middleware_the_deadline_binds_all_but_the_stream(method, added):
    app, bound = FastAPI(), {}

    @app.middleware("http")
    async def pass_on(request, call_next):
        response = await call_next(request)
        bound["middleware"] = seawall.time_left() is not None
        return response

    @app.api_route("/", methods=[method])
    async def answer():
        async def chunks():
            bound["stream"] = seawall.time_left() is not None
            yield "done"

        bound["handler"] = seawall.time_left() is not None
        return StreamingResponse(chunks())

    if added:
        app.add_middleware(Middleware, timeout=30)
    assert TestClient(app if added else Middleware(app, timeout=30)).request(method, "/").text == "done"
    assert bound == {"handler": True, "middleware": True, "stream": False}


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
def test_routes_and_probes_leave_out_the_applications_own_root_path():
    app = FastAPI(root_path="/v1")
    app.post("/login")(lambda: "welcome")
    routes = {"POST /login": Route(rate_limit="1/minute")}
    health, key = seawall.Health(), seawall.client_ip()
    client = TestClient(Middleware(GZipMiddleware(app), timeout=30, key=key, routes=routes, health=health))
    assert [client.post(path).status_code for path in ("/v1/login", "/v1/login", "/login")] == [200, 429, 429]
    assert client.get("/v1/health/live").status_code == 200


@pytest.mark.parametrize("outer_has_one", [False, True])
def test_the_deadline_does_not_bind_a_stream_behind_a_mounted_applications_own_http_middleware(outer_has_one):
    async def pass_on(request, call_next):
        return await call_next(request)

    async def chunks():
        yield str(seawall.time_left())

    site, api, version = FastAPI(), FastAPI(), FastAPI()
    version.middleware("http")(pass_on)
    if outer_has_one:
        site.middleware("http")(pass_on)

    @version.get("/feed")
    async def feed():
        assert seawall.time_left() is not None
        return StreamingResponse(chunks())

    api.mount("/v1", version)
    site.mount("/api", api)
    site.add_middleware(Middleware, timeout=30)
    assert TestClient(site).get("/api/v1/feed").text == "None"

"""What the public is told, and what happens behind a proxy."""

import asyncio
import sys
import types

import flask
import pytest

import seawall
import seawall.wsgi
from seawall._server.health import stop_signals
from seawall.asgi import Middleware
from tests.server.calling import call, serving

idle = serving(lambda scope: asyncio.sleep(0))


def probe(kind, peer, headers):
    health = seawall.Health()
    health.check("fraud screening", lambda: False)
    if kind == "asgi":
        app = Middleware(idle, timeout=20, health=health, drain_for=None)
        return asyncio.run(call(app, "/health", headers=headers, client=peer and (peer, 1))).json
    app = flask.Flask(__name__)
    app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, timeout=20, health=health, drain_for=None)
    return app.test_client().get("/health", headers=headers, environ_base={"REMOTE_ADDR": peer or ""}).json


@pytest.mark.parametrize("kind", ["asgi", "wsgi"])
def test_a_probe_gives_details_only_to_a_private_peer_that_no_proxy_has_forwarded(kind):
    for peer in ("127.0.0.1", "10.1.2.3", "::1", "::ffff:192.168.0.9", "fd00::5"):
        assert "fraud screening" in probe(kind, peer, {})["checks"]
    for peer in ("203.0.113.5", "2001:db8::1", None):
        assert probe(kind, peer, {}) == {"status": "ok"}
    for header in ("X-Forwarded-For", "Forwarded", "X-Real-IP", "Via", "X-Forwarded-Proto"):
        assert probe(kind, "10.1.2.3", {header: "10.0.0.1"}) == {"status": "ok"}


async def test_a_dependencys_retry_after_is_passed_on_as_a_minute_at_most():
    async def refused(scope):
        raise seawall.CircuitOpen("closed for the day", retry_after=86400)

    assert (await call(Middleware(serving(refused), timeout=20))).headers["retry-after"] == "60"


@pytest.mark.parametrize(
    "key, peer, is_shared",
    [
        (seawall.client_ip(), "10.0.0.2", True),
        (seawall.client_ip(), None, True),
        (lambda request: None, "10.0.0.2", True),
        (seawall.client_ip(trusted_proxies=["10.0.0.0/8"]), "10.0.0.2", False),
        (seawall.client_ip(), "198.51.100.7", False),
        (lambda request: "tenant", "10.0.0.2", False),
    ],
)
async def test_clients_who_share_a_limit_through_an_unnamed_proxy_are_reported(key, peer, is_shared, caplog):
    app = Middleware(idle, timeout=20, rate_limit="9/minute", key=key)
    await call(app, headers={"X-Forwarded-For": "203.0.113.9"}, client=peer and (peer, 1))
    assert ("trusted_proxies" in caplog.text) == is_shared


@pytest.mark.parametrize("server, module", [("granian", "granian._signals"), ("hypercorn", "hypercorn.asyncio.run")])
def test_a_server_that_lacks_the_hook_for_draining_is_reported(server, module, monkeypatch, caplog):
    def load_the_application():
        eval("warn()", {"__name__": f"{server}.server", "warn": stop_signals.warn_if_unsupported})

    pytest.importorskip(module), pytest.importorskip("granian.server.mp")
    load_the_application()
    assert "without draining" not in caplog.text
    monkeypatch.setitem(sys.modules, module, types.ModuleType(module))
    load_the_application()
    assert "without draining" in caplog.text and server in caplog.text

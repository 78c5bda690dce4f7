"""The applications that real servers run in `test_servers.py`."""

import asyncio
import os
import signal
import threading
import time
from pathlib import Path

from fastapi import FastAPI
from flask import Flask

import seawall
import seawall.asgi
import seawall.wsgi

# Tests steer a held request through files in the server's working folder.
BEGUN, RELEASE = Path("begun"), Path("release")


def hold():
    BEGUN.touch()
    while not RELEASE.exists():
        time.sleep(0.01)
    return "done"


def options():
    timeout, drain_for = (float(os.environ.get(name, 60)) for name in ("TIMEOUT", "DRAIN_FOR"))
    return {"timeout": timeout, "health": seawall.Health(), "drain_for": drain_for}


def fastapi_site():
    app, settings = FastAPI(), options()
    app.add_middleware(seawall.asgi.Middleware, **settings)
    app.api_route("/hold", methods=["GET", "POST"])(hold)
    app.post("/warmed")(settings["health"].started)

    @app.get("/hang")
    async def hang():
        await asyncio.sleep(600)

    @app.get("/block")
    async def block():
        time.sleep(0.02)

    return app


def briefly_draining_site():
    return seawall.asgi.Middleware(FastAPI(), **{**options(), "drain_for": 0.2})


def flask_site():
    app = Flask(__name__)
    app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, **options())
    app.post("/hold")(seawall.Dependency("held", timeout=60).protect(idempotent=False, thread=True)(hold))
    app.get("/block")(lambda: time.sleep(0.04) or "")
    app.post("/sigterm", endpoint="sigterm")(lambda: signal.pthread_kill(threading.get_ident(), signal.SIGTERM) or "")
    return app

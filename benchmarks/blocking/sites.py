"""The applications under test. Each takes its settings from the environment, and leaves a file once it is loaded."""

import os
import time
from pathlib import Path

urlpatterns = []


def _loaded(app):
    Path(f"loaded-{os.getpid()}").touch()
    return app


def _shop(app):
    import seawall.requests

    stock = seawall.requests.Session(seawall.Dependency("stock", timeout=float(os.environ["CALL_TIMEOUT"])))
    stock.trust_env = False

    @app.get("/about")
    def about():
        time.sleep(0.01)
        return "about us"

    @app.get("/stock")
    def in_stock():
        return stock.get(os.environ["STOCK_URL"]).text

    return _loaded(app)


def flask_shop():
    import flask

    import seawall.flask
    import seawall.wsgi

    app = flask.Flask(__name__)
    app.wsgi_app = seawall.wsgi.Middleware(app.wsgi_app, timeout=float(os.environ["TIMEOUT"]))
    seawall.flask.handle_errors(app)
    return _shop(app)


def fastapi_shop():
    import fastapi

    import seawall.asgi

    app = fastapi.FastAPI()
    app.add_middleware(seawall.asgi.Middleware, timeout=float(os.environ["TIMEOUT"]))
    return _shop(app)


def django_counters():
    from django.conf import settings
    from django.core.wsgi import get_wsgi_application
    from django.db import connection
    from django.http import HttpResponse
    from django.urls import path

    def query(request, row, sql):
        with connection.cursor() as cursor:
            cursor.execute(sql, [row])
        return HttpResponse("done")

    address = {key: os.environ[f"DATABASE_{key}"] for key in ("HOST", "PORT", "USER", "NAME")}
    settings.configure(
        ROOT_URLCONF=__name__,
        ALLOWED_HOSTS=["127.0.0.1"],
        INSTALLED_APPS=["seawall.django"],
        MIDDLEWARE=["seawall.django.Middleware"],
        DATABASES={"default": {"ENGINE": "django.db.backends.postgresql", "CONN_MAX_AGE": None, **address}},
        SEAWALL={"TIMEOUT": float(os.environ["TIMEOUT"])},
    )
    urlpatterns.append(path("read/<int:row>", query, {"sql": "SELECT hits FROM counter WHERE id = %s"}))
    urlpatterns.append(path("bump/<int:row>", query, {"sql": "UPDATE counter SET hits = hits + 1 WHERE id = %s"}))
    return _loaded(get_wsgi_application())

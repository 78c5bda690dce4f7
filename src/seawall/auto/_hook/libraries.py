"""The libraries that Seawall patches, and the well-known ones that it cannot."""

from typing import NamedTuple


class LibraryPatch(NamedTuple):
    """`function` is "module:name" inside `seawall.auto`, and is given the library's module.

    `label` is what the report calls the library. One with no label only helps the others, and is not reported.
    """

    function: str
    label: str | None = None
    serves: bool = False


# By the module whose import sets the patch off.
PATCHES = {
    "starlette.applications": LibraryPatch("_servers.starlette:patch", "Starlette", serves=True),
    "flask.app": LibraryPatch("_servers.flask:patch", "Flask", serves=True),
    "django.core.handlers.base": LibraryPatch("_servers.django:patch", "Django and its ORM", serves=True),
    "celery.app.trace": LibraryPatch("_servers.celery:patch", "Celery", serves=True),
    "gunicorn.workers.base": LibraryPatch("_servers.workers:patch_gunicorn"),
    "uvicorn.config": LibraryPatch("_servers.workers:patch_uvicorn"),
    "urllib3.connectionpool": LibraryPatch("_clients.urllib3:patch", "urllib3"),
    "urllib.request": LibraryPatch("_clients.urllib:patch", "urllib"),
    "httpx": LibraryPatch("_clients.httpx:patch", "httpx"),
    "httpx2": LibraryPatch("_clients.httpx:patch", "httpx2"),
    "aiohttp": LibraryPatch("_clients.aiohttp:patch", "aiohttp"),
    "pycurl": LibraryPatch("_clients.pycurl:patch", "pycurl"),
    "redis": LibraryPatch("_clients.redis:patch", "redis-py"),
    "smtplib": LibraryPatch("_clients.smtplib:patch", "smtplib"),
    "sqlalchemy": LibraryPatch("_clients.sqlalchemy:patch", "SQLAlchemy"),
    "sqlite3": LibraryPatch("_clients.writes:patch_sqlite"),
    "botocore.endpoint": LibraryPatch("_calls.backoff:patch", "boto3"),
    "openai._base_client": LibraryPatch("_calls.backoff:patch", "OpenAI"),
    "anthropic._base_client": LibraryPatch("_calls.backoff:patch", "Anthropic"),
    "stripe._http_client": LibraryPatch("_calls.backoff:patch_stripe", "Stripe"),
    "tenacity.nap": LibraryPatch("_calls.backoff:patch_tenacity"),
}

# These are covered through the libraries above.
BUILT_ON_OTHERS = {"fastapi": "FastAPI", "requests": "requests"}

# The first process of these servers may only start the workers, which print reports of their own.
START_WORKERS = ("gunicorn", "uvicorn")

OTHER_FRAMEWORKS = ("bottle", "eventlet", "falcon", "litestar", "pyramid", "quart", "sanic", "tornado")

_SQL_DRIVERS = ("aiomysql", "aiosqlite", "asyncpg", "MySQLdb", "psycopg", "psycopg2", "pymysql")

# Clients whose calls are not bounded. `_clients/writes.py` notices the writes of most.
NOT_COVERED = {
    **{name: f"direct use of {name}" for name in _SQL_DRIVERS},
    "kombu.transport.pyamqp": "sending tasks over AMQP",
    "confluent_kafka.aio": "confluent_kafka",
    **{
        name: name
        for name in (
            *("aio_pika", "aiokafka", "aiosmtplib", "cassandra", "confluent_kafka", "curl_cffi", "grpc", "kafka"),
            *("ldap", "ldap3", "nats", "oracledb", "paramiko", "pika", "pylibmc", "pymemcache", "pymongo", "pyodbc"),
            "valkey",
        )
    },
}

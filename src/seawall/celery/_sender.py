"""Hands stored tasks to Celery's broker. Its client blocks, so a few threads do it, each send on a lent connection."""

import asyncio
import contextlib
import json
import socket
from typing import Any

from celery import Celery
from kombu.exceptions import OperationalError
from kombu.utils import json as celerys_json

from seawall._calls.classify.causes import causes
from seawall._util.text import describe_error
from seawall.durable._worker.threads import Threads
from seawall.durable.brokers._contract import BrokerUnavailable, MessageRefused, Outgoing

_THREADS = 8
_SOCKET_SECONDS = 10
# RabbitMQ confirms only when asked to, and by default Redis is waited for without end.
_CONFIRMED = {"confirm_publish": True}
_BOUNDED = dict.fromkeys(("socket_timeout", "socket_connect_timeout", "read_timeout", "write_timeout"), _SOCKET_SECONDS)


class CelerySender:
    def __init__(self, app: Celery) -> None:
        self._app: Any = app
        self._pool: _OpenResources | None = None

    def __repr__(self) -> str:
        return f"<Celery app {self._app.main}>"

    async def send(self, outgoing: Outgoing) -> None:
        pool = self._pool = self._pool or _OpenResources()
        await pool.turns.acquire()
        sending = pool.threads.run(lambda: self._send(pool, outgoing))
        # An abandoned send holds its slot until its thread ends, so a silent broker cannot use up more threads.
        sending.add_done_callback(lambda _: pool.turns.release())
        sending.add_done_callback(asyncio.Future.exception)  # or asyncio would log what nobody waits for
        await asyncio.shield(sending)

    async def close(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.closed = True
            pool.threads.close()
            while pool.idle:
                _drop(pool.idle.pop())

    def _send(self, pool: "_OpenResources", outgoing: Outgoing) -> None:
        call = celerys_json.loads(json.dumps(outgoing.message.data))
        if not isinstance(call, dict) or call.keys() != {"task", "args", "kwargs", "options"}:
            raise MessageRefused("it is not a task: this topic is for Outbox.send alone")
        connection = self._connection(pool)
        try:
            self._app.send_task(
                *(call["task"], call["args"], call["kwargs"]),
                **{"confirm_timeout": _SOCKET_SECONDS, **call["options"]},
                task_id=outgoing.message.id,
                connection=connection,
                retry=False,
            )
        except Exception as error:
            _drop(connection)
            # The result backend is contacted too, and reports its outage as the cause of a RuntimeError.
            outages = (OperationalError, OSError, *connection.connection_errors, *self._backend_errors())
            if any(isinstance(link, outages) for link in causes(error)):
                raise BrokerUnavailable(describe_error(error)) from error
            raise
        if pool.closed:
            _drop(connection)
        else:
            pool.idle.append(connection)

    def _connection(self, pool: "_OpenResources") -> Any:
        with contextlib.suppress(IndexError):
            return pool.idle.pop()
        options = {**_BOUNDED, **self._app.conf.broker_transport_options, **_CONFIRMED}
        connection = self._app.connection_for_write(transport_options=options)
        try:
            # By default the client would keep retrying.
            return connection.ensure_connection(max_retries=len(connection.alt), interval_start=0, interval_step=0)
        except Exception as error:
            _drop(connection)
            raise BrokerUnavailable(describe_error(error)) from error

    def _backend_errors(self) -> tuple[type[Exception], ...]:
        return tuple(getattr(self._app.backend, "connection_errors", ()))


class _OpenResources:
    """What one worker's run has open."""

    def __init__(self) -> None:
        self.turns = asyncio.Semaphore(_THREADS)
        self.threads = Threads("celery")
        self.idle: list[Any] = []
        self.closed = False


def _drop(connection: Any) -> None:
    """Closes the socket, and waits for no goodbye from the broker."""
    with contextlib.suppress(Exception):
        connection.collect(socket.getdefaulttimeout())  # it sets the default, for all threads

"""`Idempotency-Key` for inbound HTTP: a request that is sent twice has its effect once."""

from seawall.durable.idempotency.borrowed import Cursor
from seawall.durable.idempotency.claim import Claim, current
from seawall.durable.idempotency.lease import KeyLost
from seawall.durable.idempotency.undoing import StillRunning, Undo, aundo, undo
from seawall.idempotency.asgi import ASGIMiddleware
from seawall.idempotency.wsgi import WSGIMiddleware

__all__ = [
    "ASGIMiddleware",
    "Claim",
    "Cursor",
    "KeyLost",
    "StillRunning",
    "Undo",
    "WSGIMiddleware",
    "aundo",
    "current",
    "undo",
]

"""`Idempotency-Key` for inbound HTTP: a request that is sent twice has its effect once.

`ASGIMiddleware` and `WSGIMiddleware` claim a request's key in a `Store` before the handler runs, and replay the stored
response to each repeat. A handler gets its `Claim` from `current()`, to complete the key in its own transaction.

This package holds the public names and the two middlewares. The decisions are in `seawall.durable._idempotency`, which
Django's decorator uses too.
"""

from seawall._util.exports import export_errors
from seawall.durable._idempotency.claim import Claim, Undo, aundo, current, undo
from seawall.durable._idempotency.events import KeyAnswered, KeyOverrun, KeyTrouble, ResponseNotKept
from seawall.durable._idempotency.lease import KeyLost, StillRunning
from seawall.durable._idempotency.table import Cursor
from seawall.idempotency._asgi import ASGIMiddleware
from seawall.idempotency._wsgi import WSGIMiddleware

__all__ = [
    "ASGIMiddleware",
    "Claim",
    "Cursor",
    "KeyAnswered",
    "KeyLost",
    "KeyOverrun",
    "KeyTrouble",
    "ResponseNotKept",
    "StillRunning",
    "Undo",
    "WSGIMiddleware",
    "aundo",
    "current",
    "undo",
]

export_errors(__name__, KeyLost, StillRunning)

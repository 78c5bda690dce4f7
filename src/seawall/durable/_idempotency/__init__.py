"""Idempotency keys for inbound HTTP, independent of any framework.

Each caller's key is one row (`table.py`), named by a digest (`identity.py`). An adapter asks `Keys` (`keys.py`) what to
do with a request. It gets either a response to send (`responses.py`) or a `Lease` on the row (`lease.py`), under which
it runs the handler. A background thread renews the lease meanwhile (`renewer.py`). The handler sees the lease as a
`Claim` (`claim.py`), with which it can complete or undo a key in its own transaction.

When the handler ends, its response is stored for repeats. The key is freed only if the request certainly had no effect.
A lease that runs out means that its process died, so the outcome is unknown unless the route is `atomic`.

Nothing is imported here, because the store imports `table.py` and the other modules import the store.
"""

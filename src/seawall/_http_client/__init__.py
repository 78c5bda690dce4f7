"""The client half of HTTP: which requests may be sent again, their idempotency keys, and the connection pool.

The modules at this level know no client library. `exchange.py` is the place to start: it is the `CallAdapter` for one
request and all its attempts. Each subpackage fits that to one library, and its `client_setup.py` holds what is changed
in the library's client.
"""

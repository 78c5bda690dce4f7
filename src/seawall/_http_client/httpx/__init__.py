"""Fits `_http_client` to httpx and httpx2, which differ in little but their names.

`clients.py` has the base classes of the public clients, which run each request under an `Exchange` (`exchange.py`).
Every hop passes through `transports.py`, and `trace.py` notes whether any of the request has been sent.
`client_setup.py` prepares a new client, and chooses between enforcing and observing.

`pool.py` replaces httpcore's connection pool. `network.py` makes a blocking client's sockets end with the attempt, and
`streams.py` bounds a streamed body. `private_names.py` holds every private name of those libraries that is used.
"""

"""Fits `_http_client` to aiohttp. The public `ClientSession` is in `seawall/aiohttp.py`.

The session runs each request under an `Exchange`. `hops.py` acts on every request that aiohttp then sends, including
redirects. `bodies.py` keeps a request's files open for the next attempt, and `streams.py` reads the response's body
within the attempt or bounds it as a stream. `private_names.py` holds every private name of aiohttp that is used.
`client_setup.py` prepares a new session, and chooses between enforcing and observing.
"""

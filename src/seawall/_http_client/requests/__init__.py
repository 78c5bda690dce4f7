"""Fits `_http_client` to requests and to urllib3. The public `Session` is in `seawall/requests.py`.

The session runs each request under an `Exchange` (`exchange.py`). `pool.py` bounds each wait of its adapters, turns
their retries off and manages their connections. `signing.py` runs `auth=` again for each attempt, and `streams.py`
bounds a streamed body. `client_setup.py` prepares the session's adapters, and chooses between enforcing and observing.
"""

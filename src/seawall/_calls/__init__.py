"""Calling out: a `Dependency`, and the engine that runs each call to it.

A call is one or more attempts. `executor.py` holds the two loops, blocking and async, that wait and call. Every
decision is made elsewhere, once for both: `attempt.py` handles one try, and `call.py` decides whether to try again.
A `CallAdapter` holds what differs between a protected function and each client library.
"""

"""Calling out: a `Dependency`, and the engine that runs each call to it.

A call is one or more attempts. `executor.py` holds the two loops, blocking and async, that wait and call. Every
decision is made elsewhere, once for both: `attempt.py` handles one try, and `call.py` decides whether to try again.
A `CallAdapter` holds what differs between a protected function and each client library.

Before it runs, an attempt passes `admission.py`, which waits for as long as the breakers and limits in
`seawall._policies.admission` say. `state.py` keeps those behind the dependency's one lock. `observing.py` stands in for
the attempt, the call and admission in observe-only mode. `hedging.py` wraps one attempt, and `fallback.py` wraps a
whole call.
"""

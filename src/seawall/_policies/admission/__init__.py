"""Whether an attempt at a dependency may start now, must wait, or is refused.

A fault domain is a part of a dependency that fails together: one endpoint, one host, or the whole dependency. Each has
a circuit breaker, a concurrency limit and a queue. An attempt carries a `Ticket` through the domains of its route,
narrowest first, and takes a slot in each. When it ends, its `AttemptResult` goes back to the same domains.

While a breaker has only just opened, tickets wait in the queue and one at a time goes ahead as a probe. When the
breaker closes, the limit lets the queue out gradually, and then follows the dependency's latency or its 429s.

Start with `controller.py`, which holds the domains of one dependency, and then read `domain.py`. Nothing here waits or
locks: `seawall._calls.admission` does that.
"""

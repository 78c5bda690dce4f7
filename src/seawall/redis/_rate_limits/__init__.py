"""Rate limits that are shared through Redis.

Each decision is one run of `limits.lua`, which repeats the arithmetic of `_policies/rate_limit` on the server's clock.
`scripts.py` finds the cluster node for a key, and `node.py` holds the connections and the breaker of one node. When
Redis gives no answer, `limits.py` lets the process decide from its own counts.
"""

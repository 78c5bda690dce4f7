"""`RateLimiter`, which puts a clock, a lock and a storage around the algorithms in `_policies/rate_limit`.

A caller either gets a `Decision` at once, or waits for a permit in a first-come, first-served queue.
"""

"""Load shedding: how many requests a server runs at once, and which of the rest wait or are refused.

Start at `shedder.py`. It takes its limit from `adaptive_limit.py`, which watches latency, and keeps the waiting
requests in `queue.py`, where the tenants of `tenants.py` take turns. `backlog.py` judges a wait in front of the
process. `shadow.py` runs the same rules for observe-only mode.
"""

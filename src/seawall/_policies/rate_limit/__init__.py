"""The rate-limit algorithms: token bucket, leaky bucket, fixed window and sliding window.

`rates.py` parses a limit such as "100/minute". Each algorithm meets the contract in `algorithm.py` and holds no state
of its own. The state of each key lives in a `KeyTable`.
"""

"""`less_margin`, which gives a server a little less time than its client will wait.

The server then gives up first. Otherwise the client could retry while the first attempt is still running.
"""

_SHARE = 0.1
_LONGEST = 0.05


def less_margin(seconds: float, *, rounding: float = 0.0) -> float:
    """The server's part of a caller's time. `rounding` is the share by which that time may have been overstated."""
    return seconds - min(_SHARE * seconds, _LONGEST + rounding * seconds)

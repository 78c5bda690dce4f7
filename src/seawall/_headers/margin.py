"""A client that leaves first and retries has its work done twice. So the server is given a little less time."""

_SHARE = 0.1
_LONGEST = 0.05


def less_margin(seconds: float, *, rounding: float = 0.0) -> float:
    """The server's part of a caller's time. `rounding` is the share by which that time may have been overstated."""
    return seconds - min(_SHARE * seconds, _LONGEST + rounding * seconds)

"""A small program that ends the service's process groups when its standard input closes.

The drill holds the other end of that pipe, and writes each group's id to it. So the service ends however the drill
does, after `kill -9` too.
"""

import os
import signal
import sys
import time

_SECONDS_TO_STOP = 3.0


def _signal_groups(groups: set[int], number: int) -> set[int]:
    """Return the groups that still have a process."""
    alive = set()
    for group in groups:
        try:
            os.killpg(group, number)
        except (ProcessLookupError, PermissionError):
            continue
        alive.add(group)
    return alive


def main() -> None:
    groups = {int(line) for line in sys.stdin}
    for number in (signal.SIGTERM, signal.SIGKILL):
        groups, ends_at = _signal_groups(groups, number), time.monotonic() + _SECONDS_TO_STOP
        while groups and time.monotonic() < ends_at:
            time.sleep(0.02)
            groups = _signal_groups(groups, 0)


if __name__ == "__main__":
    main()

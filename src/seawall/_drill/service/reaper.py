"""A small program that ends the service's process groups when its standard input closes.

The drill holds the other end of that pipe, and writes each group's id to it. So the service ends however the drill
does, after `kill -9` too.
"""

import os
import select
import signal
import sys
import time
from io import FileIO

_SECONDS_TO_STOP = 3.0
_SECONDS_BETWEEN_LOOKS = 0.5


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


def _living_groups(pipe: FileIO) -> set[int]:
    """Read ids until the pipe closes. A group that ends is dropped, since another program may get its id."""
    groups: set[int] = set()
    while True:
        if select.select([pipe], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            if not (line := pipe.readline()):
                return groups
            groups.add(int(line))
        groups = _signal_groups(groups, 0)


def main() -> None:
    groups = _living_groups(FileIO(sys.stdin.fileno()))
    for number in (signal.SIGTERM, signal.SIGKILL):
        groups, ends_at = _signal_groups(groups, number), time.monotonic() + _SECONDS_TO_STOP
        while groups and time.monotonic() < ends_at:
            time.sleep(0.02)
            groups = _signal_groups(groups, 0)


if __name__ == "__main__":
    main()

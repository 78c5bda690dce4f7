"""Tells the operator what is covered and what is not, on standard error, where no logging set-up can hide it.

Libraries load one by one. So there is one report when the application has loaded, and a line for each later library.
"""

import os
import sys
from contextlib import suppress


def say(message: str) -> None:
    with suppress(OSError, ValueError, AttributeError):  # a daemon may have closed the stream
        sys.stderr.write(f"seawall[{os.getpid()}]: {message}\n")
        sys.stderr.flush()


class CoverageReport:
    def __init__(self, timeout: float, observe_only: bool) -> None:
        self._mode = f"{'observing only, ' if observe_only else ''}timeout {timeout:g} s"
        self._servers: list[str] = []
        self._clients: list[str] = []
        self._not_covered: list[str] = []
        self._is_printed = False
        self.has_unseen_writes = False

    def covered(self, label: str, *, serves: bool = False) -> None:
        (self._servers if serves else self._clients).append(label)
        if self._is_printed:
            say(f"also covered: {label}")

    def not_covered(self, label: str) -> None:
        if label not in self._not_covered:
            self._not_covered.append(label)
            if self._is_printed:
                say(f"NOT covered: {label}")

    def print_once(self) -> None:
        if self._is_printed:
            return
        self._is_printed = True
        covered = sorted(self._servers + self._clients, key=str.lower)
        say(f"{self._mode}; covered: {', '.join(covered) or 'nothing'}")
        if self._not_covered:
            say(f"NOT covered: {', '.join(self._not_covered)}")
        if not self._servers:
            say("no FastAPI, Starlette, Flask, Django or Celery server is running, so nothing here gets a deadline")

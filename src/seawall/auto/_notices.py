"""Lines for the operator about calls and requests. An outage repeats them, so each kind has a quota."""

from collections.abc import Hashable

from seawall._util import clock
from seawall._util.log_quota import LogQuota
from seawall._util.text import printable
from seawall.auto._hook.report import say

_quota = LogQuota()


def notify(kind: Hashable, message: str) -> None:
    if (skipped := _quota.take(kind, clock.now())) is not None:
        say(printable(message) + (f" ({skipped} more like it were not printed)" if skipped else ""))

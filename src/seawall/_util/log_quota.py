"""`LogQuota`, which limits how often one kind of line is logged, so that an outage does not flood the log."""

from collections.abc import Hashable

LINES = 5
PERIOD = 10.0
_MOST_GROUPS = 4096


class _Group:
    __slots__ = ("began", "lines", "skipped")

    def __init__(self, now: float) -> None:
        self.began = now
        self.lines = self.skipped = 0


class LogQuota:
    def __init__(self) -> None:
        self._groups: dict[Hashable, _Group] = {}

    def take(self, name: Hashable, now: float) -> int | None:
        """None if this line is over the quota. Otherwise, how many lines were skipped before it."""
        group = self._groups.get(name)
        if group is None:
            if len(self._groups) >= _MOST_GROUPS:
                self._groups.clear()
            group = self._groups[name] = _Group(now)
        elif not group.began <= now < group.began + PERIOD:
            group.began, group.lines = now, 0
        if group.lines >= LINES:
            group.skipped += 1
            return None
        group.lines += 1
        skipped, group.skipped = group.skipped, 0
        return skipped

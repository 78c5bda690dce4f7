"""The order in which a PostgreSQL driver tries the hosts of a URL that names several.

A driver waits longer for a silent host than an attempt lasts, so it would never get to the next one. A host that has
used up a whole attempt is therefore tried last for a while.
"""

from typing import Any

from seawall._util import clock

_SECONDS_TRIED_LAST = 60.0


class HostOrder:
    def __init__(self) -> None:
        self._skipped, self._until = 0, 0.0

    @property
    def skipped(self) -> int:
        """How many hosts are moved from the front to the back."""
        return self._skipped if clock.now() < self._until else 0

    def skip_one_more(self, than: int) -> None:
        """`than` is what `skipped` was when the attempt began, so that attempts which fail together skip one host."""
        self._skipped, self._until = than + 1, clock.now() + _SECONDS_TRIED_LAST

    def arrange(self, arguments: dict[str, Any]) -> None:
        """Reorder the arguments of a driver's `connect`. libpq takes text with commas, and asyncpg takes lists."""
        skipped = self.skipped
        for name in ("host", "hostaddr", "port") if skipped else ():
            value = arguments.get(name)
            items = value.split(",") if isinstance(value, str) else value
            if isinstance(items, list | tuple) and len(items) > 1:
                first = skipped % len(items)
                moved = [*items[first:], *items[:first]]
                arguments[name] = ",".join(moved) if isinstance(value, str) else moved

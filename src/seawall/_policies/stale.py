"""The last good result for each key, to stand in during an outage."""

from collections import OrderedDict
from collections.abc import Hashable

Result = tuple[object] | None  # in a tuple, since None is a result too


class StaleResults:
    """At most `most` results, none older than `keep_for`. They are held oldest first, so both bounds cut one end."""

    def __init__(self, keep_for: float, most: int) -> None:
        self._keep_for = keep_for
        self._most = most
        self._results: OrderedDict[Hashable, tuple[float, Result]] = OrderedDict()

    def put(self, key: Hashable, result: Result, asked_at: float, now: float) -> None:
        """None withdraws the key's result. A slow answer that was asked for before that cannot bring it back."""
        entry = self._results.get(key)
        if entry is not None and entry[1] is None and asked_at < entry[0]:
            return
        self._results.pop(key, None)
        self._results[key] = now, result
        while len(self._results) > self._most or now - next(iter(self._results.values()))[0] > self._keep_for:
            self._results.popitem(last=False)

    def get(self, key: Hashable, now: float) -> Result:
        entry = self._results.get(key)
        return entry[1] if entry is not None and now - entry[0] <= self._keep_for else None

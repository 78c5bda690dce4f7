"""Lets a client that keeps its own timer follow its attempt, if the request's deadline is lifted meanwhile."""

from seawall._calls.deadlines import NEVER, current


class Extension:
    """Make it where the client works out its time limit. When that time is up, ask whether there is more."""

    __slots__ = ("_ends_at", "_scope")

    def __init__(self) -> None:
        self._scope = scope = current.get()
        self._ends_at = NEVER if scope is None else scope.ends_at

    def take(self) -> float:
        """The seconds that the attempt has gained since this was made or last asked. Usually 0."""
        if self._scope is None or not self._ends_at < (ends_at := self._scope.ends_at) < NEVER:
            return 0.0
        gained, self._ends_at = ends_at - self._ends_at, ends_at
        return gained

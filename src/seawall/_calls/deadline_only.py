"""A dependency that an adapter makes by default, with no timeout of its own: the caller's deadline ends its calls.

Once a request has had an effect and its deadline is lifted, each call gets the request's whole timeout.
"""

from seawall._calls.dependency import Dependency

# Every dependency needs a timeout. This one is meant to be longer than any deadline.
_NOMINAL_TIMEOUT = 3600


class DeadlineOnlyDependency(Dependency):
    """Its type tells `seawall explain` that the user's code chose none of its settings."""

    def __init__(self, name: str, *, observe_only: bool) -> None:
        super().__init__(name, timeout=_NOMINAL_TIMEOUT, bulkhead=None, observe_only=observe_only)
        # The settings file or a variable can still give it one.
        self._has_own_timeout = not self._sources.keys().isdisjoint({"timeout", "total_timeout"})


def has_own_timeout(dependency: Dependency) -> bool:
    return dependency._has_own_timeout

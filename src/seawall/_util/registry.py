"""`Registry`, a weak set of all the live objects of one kind, for metrics and for resetting them after a fork.

A `WeakSet` would not do, because it cannot be listed while another thread adds to it.
"""

import weakref
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    def __init__(self) -> None:
        # A dict, because copying one is a single step, and it keeps their order.
        self._references: dict[weakref.ref[T], None] = {}

    def add(self, member: T) -> None:
        self._references[weakref.ref(member, self._forget)] = None

    def living(self) -> list[T]:
        """Oldest first."""
        return [member for reference in self._references.copy() if (member := reference()) is not None]

    def _forget(self, reference: weakref.ref[T]) -> None:
        self._references.pop(reference, None)

"""Keeps a test of a failing dependency quick in real time, where waiting for recovery would take seconds."""

from collections.abc import Iterator
from contextlib import contextmanager

from seawall._calls import waiting


@contextmanager
def waits_skipped(dependency: str | None) -> Iterator[None]:
    waiting.skipped.append(dependency)
    try:
        yield
    finally:
        waiting.skipped.remove(dependency)


@contextmanager
def no_waiting() -> Iterator[None]:
    """Within the block, in every thread, a call tries at once where it would have waited for recovery."""
    with waits_skipped(None):
        yield

"""The commands that work on a store run on each database."""

from tests.durable.conftest import kind, new_store, store, url

__all__ = ["kind", "new_store", "store", "url"]

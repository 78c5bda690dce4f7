from tests.durable.conftest import emitted, kind, new_store, store, url  # noqa: F401 - fixtures

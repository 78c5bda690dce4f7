"""Idempotency keys for inbound HTTP, free of any framework. An adapter starts from `keys.Keys`.

Nothing is imported here, so that the store can load `table` without the rest, which depends on the store.
"""

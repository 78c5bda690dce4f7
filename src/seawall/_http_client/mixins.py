"""Adds one of our mixins to a class that the library's user has chosen, such as that of a connection."""

import functools


@functools.cache
def with_mixin(mixin: type, kind: type) -> type:
    """A subclass of both. It keeps the name of `kind`, which shows in the library's messages."""
    return type(kind.__name__, (mixin, kind), {})

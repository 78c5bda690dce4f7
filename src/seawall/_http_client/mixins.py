"""Libraries let their users choose a class, such as that of a connection. Ours must go on top of whichever it is."""

import functools


@functools.cache
def with_mixin(mixin: type, kind: type) -> type:
    """It keeps the name of `kind`, which shows in the library's messages."""
    return type(kind.__name__, (mixin, kind), {})

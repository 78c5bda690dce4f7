"""`after_fork`, which registers a function to run in a forked child.

A child has none of its parent's threads, so any lock, slot or connection that they held must be made again there.
"""

import os
from collections.abc import Callable


def after_fork(in_child: Callable[[], object], *, before: Callable[[], object] = lambda: None) -> None:
    if hasattr(os, "register_at_fork"):  # Windows has no fork
        os.register_at_fork(before=before, after_in_child=in_child)

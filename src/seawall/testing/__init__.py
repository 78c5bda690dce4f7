"""Tools for testing code that uses Seawall.

`virtual_time` runs a test on a clock that skips every wait, with repeatable jitter. `faults` makes a dependency's next
attempts fail in the ways that you list. `no_waiting` stops calls from waiting for recovery in a test that uses real
time, and `reset` clears the state that one test would leave for the next.

`plugin.py` offers these as pytest fixtures. `_sagas.py` runs a saga against every failure at every step.
"""

import importlib
from typing import TYPE_CHECKING, Any

from seawall.testing._scripted import Script, ScriptedAttempt, faults
from seawall.testing._state import reset
from seawall.testing._virtual import VirtualClock, in_virtual_time, virtual_time
from seawall.testing._waits import no_waiting

if TYPE_CHECKING:
    from seawall.testing._sagas import BrokenSaga as BrokenSaga
    from seawall.testing._sagas import aexplore_saga as aexplore_saga
    from seawall.testing._sagas import explore_saga as explore_saga
else:

    def __getattr__(name: str) -> Any:
        """The saga explorer needs the `durable` extra, so it is loaded on first use and is not in `__all__`."""
        if name in ("BrokenSaga", "aexplore_saga", "explore_saga"):
            return getattr(importlib.import_module("seawall.testing._sagas"), name)
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


__all__ = [
    "Script",
    "ScriptedAttempt",
    "VirtualClock",
    "faults",
    "in_virtual_time",
    "no_waiting",
    "reset",
    "virtual_time",
]

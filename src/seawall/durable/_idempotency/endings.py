"""What becomes of a key when its handler has ended. One pure function decides."""

from enum import Enum, auto
from typing import NamedTuple

from seawall._server.problems import DO_NOT_RETRY, Header
from seawall.durable._idempotency.table import APPLIED, NONE, UNKNOWN

# Each says that the request was not carried out and should be sent again: elsewhere, with credentials, or later.
_TRY_AGAIN = frozenset({307, 308, 401, 407, 408, 421, 425, 429, 503})


class Ending(NamedTuple):
    """How the handler ended. `body` is None if it was too large, or broke off."""

    status: int
    headers: list[Header]
    body: bytes | None

    @property
    def only_says_try_again(self) -> bool:
        """A 429 or 503 that is marked as spent comes from a handler that had begun, and whose own call failed."""
        spent = any((name.lower(), value.strip().lower()) == DO_NOT_RETRY for name, value in self.headers)
        return self.status in _TRY_AGAIN and not (spent and self.status in (429, 503))

    @property
    def is_failure(self) -> bool:
        return self.status >= 500 or self.status in _TRY_AGAIN


class KeyDecision(Enum):
    STORE = auto()
    KEEP_COMMITTED = auto()
    FREE = auto()


def decision_for(ending: Ending, *, committed: bool, rolled_back: bool, atomic: bool) -> KeyDecision:
    """`committed` and `rolled_back` are about a transaction in which the handler completed the key."""
    if committed:
        return KeyDecision.KEEP_COMMITTED if ending.is_failure or ending.body is None else KeyDecision.STORE
    if ending.only_says_try_again:
        return KeyDecision.FREE
    if atomic and (ending.is_failure or (rolled_back and ending.status < 400)):
        return KeyDecision.FREE
    return KeyDecision.STORE


def effect(ending: Ending, *, in_doubt: bool = False) -> str:
    """`in_doubt`: a part of the effect may stand without the rest, as after a crash."""
    if in_doubt or ending.is_failure:
        return UNKNOWN
    return APPLIED if ending.status < 400 else NONE

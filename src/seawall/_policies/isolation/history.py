"""How the latest requests to each path, route and dependency ended.

The table has a fixed size and lives in a plain buffer, so that processes can share it through a mapped file. They
take no lock: two writes that cross can lose one ending, which only delays a decision by one request.
"""

import struct
from collections.abc import Iterator
from hashlib import blake2s
from typing import NamedTuple

from seawall._util.paths import path_shape

# A key is failing while this many of its last eight endings were bad.
_BAD_ENDINGS_TO_FAIL = 3
_LONGEST_PATH = 200

# When the last record expires, and until when some request counts as having ended badly of late.
_HEADER = struct.Struct("=dd")
_RECORD = struct.Struct("=QQddB7x")
# A key may be in any record of its own set. A new key replaces the one that expires first.
_SETS, _RECORDS_IN_A_SET = 256, 4
_SET_SIZE = _RECORDS_IN_A_SET * _RECORD.size
HISTORY_SIZE = _HEADER.size + _SETS * _SET_SIZE


def route_of(method: str, path: str) -> str:
    """A middleware runs before the router, so it takes each segment that holds a digit for a parameter."""
    return f"{method} {path_shape(path)}"


class IsolationRecord(NamedTuple):
    """All that is known of one path, route or dependency."""

    key: int
    # The key of what had the last bad ending: a path in a route's record, and a route in a dependency's.
    last_blamed: int = 0
    # How long the last success took, if it was slow.
    slow_success: float = 0.0
    expires: float = 0.0
    # The last eight endings, with the newest in the lowest bit. A 1 is a bad ending.
    endings: int = 0

    @property
    def is_failing(self) -> bool:
        return self.endings.bit_count() >= _BAD_ENDINGS_TO_FAIL

    def with_ending(self, *, bad: bool) -> "IsolationRecord":
        return self._replace(endings=(self.endings << 1 | bad) & 0xFF)


class IsolationHistory:
    """`salt` keeps an attacker from choosing a path that pushes a given key out of the table."""

    def __init__(self, salt: bytes, memory: memoryview | None = None) -> None:
        self._salt = salt
        self._memory = memoryview(bytearray(HISTORY_SIZE)) if memory is None else memory

    def request_keys(self, method: str, path: str) -> tuple[int, int]:
        """The keys of a request's route and of its path."""
        return self._key(b"route", route_of(method, path)), self._key(b"path", f"{method} {path[:_LONGEST_PATH]}")

    def dependency_key(self, name: str) -> int:
        return self._key(b"call", name)

    def is_empty(self, now: float) -> bool:
        return bool(_HEADER.unpack_from(self._memory)[0] <= now)

    def get(self, key: int, now: float) -> IsolationRecord:
        """A blank record if the key is unknown or has expired."""
        for _, record in self._set_of(key):
            if record.key == key and record.expires > now:
                return record
        return IsolationRecord(key)

    def put(self, record: IsolationRecord) -> None:
        offset, _ = min(self._set_of(record.key), key=lambda found: (found[1].key != record.key, found[1].expires))
        _RECORD.pack_into(self._memory, offset, *record)
        last_expiry, troubled_until = _HEADER.unpack_from(self._memory)
        _HEADER.pack_into(self._memory, 0, max(last_expiry, record.expires), troubled_until)

    def note_trouble(self, until: float) -> None:
        _HEADER.pack_into(self._memory, 0, _HEADER.unpack_from(self._memory)[0], until)

    def is_troubled(self, now: float) -> bool:
        return bool(_HEADER.unpack_from(self._memory)[1] > now)

    def _key(self, kind: bytes, text: str) -> int:
        return int.from_bytes(
            blake2s(text.encode(errors="replace"), digest_size=8, salt=self._salt, person=kind).digest()
        )

    def _set_of(self, key: int) -> Iterator[tuple[int, IsolationRecord]]:
        start = _HEADER.size + key % _SETS * _SET_SIZE
        for offset in range(start, start + _SET_SIZE, _RECORD.size):
            yield offset, IsolationRecord._make(_RECORD.unpack_from(self._memory, offset))

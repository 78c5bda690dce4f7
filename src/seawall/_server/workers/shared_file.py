"""The small file through which the worker processes of one server see each other's requests.

Each process maps the file and owns one row of it, in which it records the request that it is serving. It owns the
row by a lock on one byte, which the kernel drops when the process dies, even by `kill -9`. Requests take no lock.

The file holds times and salted hashes, and no path or name. It is worthless once its server has stopped, and the
next server to start deletes it.
"""

import mmap
import os
import stat
import struct
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from seawall._policies.isolation.history import HISTORY_SIZE, IsolationHistory
from seawall._policies.isolation.workers import RunningRequest

_MOST_PROCESSES = 1024
# The salt, and how many rows have ever been owned.
_HEADER = struct.Struct("=8sQ")
# A `RunningRequest`, and the process that is doing it. An idle row is all zeros.
_ROW = struct.Struct("=ddQQQ")
_HISTORY_AT = _HEADER.size + _MOST_PROCESSES * _ROW.size
_SIZE = _HISTORY_AT + HISTORY_SIZE
# Byte N of the file is locked by the owner of row N, and this byte by a process that is choosing its row.
_SETUP_BYTE = _MOST_PROCESSES
# The number stands for the layout. Change it with the layout, since two releases run side by side in a reload.
_PREFIX = "seawall-workers-1-"
# A file that is younger than this may be about to get its first lock.
_SECONDS_BEFORE_DELETING = 60


class SharedFile:
    def __init__(self, path: Path) -> None:
        """Open or make the file, and take a row in it. Raises OSError if that cannot be done safely."""
        # It stays open for the life of the process, since closing it would drop the lock.
        self._descriptor = _open_own(path, os.O_CREAT)
        try:
            _lock(self._descriptor, _SETUP_BYTE, 1, wait=True)
            if _lock(self._descriptor, 0, _MOST_PROCESSES):
                # No other process is using it. Every byte is written, so that a full disk is an error now, and not
                # a signal when the mapped page is first touched.
                if os.pwrite(self._descriptor, _HEADER.pack(os.urandom(8), 0).ljust(_SIZE, b"\0"), 0) < _SIZE:
                    raise OSError(f"there is no room for {path}")
                _unlock(self._descriptor, 0, _MOST_PROCESSES)
            self._memory = memoryview(mmap.mmap(self._descriptor, _SIZE))
            self._row, self._pid = self._take_row(), os.getpid()
            _unlock(self._descriptor, _SETUP_BYTE, 1)
        except BaseException:
            os.close(self._descriptor)
            raise
        self.history = IsolationHistory(_HEADER.unpack_from(self._memory)[0], self._memory[_HISTORY_AT:])
        self.write(None)

    def write(self, work: RunningRequest | None) -> None:
        fields = (0, 0, 0, 0, 0) if work is None else (*work, self._pid)
        _ROW.pack_into(self._memory, _HEADER.size + self._row * _ROW.size, *fields)

    def read_others(self, now: float) -> list[RunningRequest]:
        rows = self._memory[_HEADER.size : _HEADER.size + _HEADER.unpack_from(self._memory)[1] * _ROW.size]
        return [
            RunningRequest(began, stuck_at, route, path)
            for row, (began, stuck_at, route, path, pid) in enumerate(_ROW.iter_unpack(rows))
            # A worker that was killed leaves its request behind, which soon looks stuck.
            if pid and row != self._row and (stuck_at > now or _is_alive(pid))
        ]

    def _take_row(self) -> int:
        for row in range(_MOST_PROCESSES):
            if _lock(self._descriptor, row, 1):
                salt, rows = _HEADER.unpack_from(self._memory)
                _HEADER.pack_into(self._memory, 0, salt, max(rows, row + 1))
                return row
        raise OSError(f"more than {_MOST_PROCESSES} processes share the file")


def open_shared_file(server: str) -> SharedFile:
    """`server` must be the same in all the workers of one server. Raises OSError if no folder can hold the file."""
    name = f"{_PREFIX}{os.geteuid()}-{server}"
    try:
        return _open_in(Path(tempfile.gettempdir()), name)
    except OSError:
        # A container with a read-only file system still has this folder.
        return _open_in(Path("/dev/shm"), name)


def _open_in(folder: Path, name: str) -> SharedFile:
    file = SharedFile(folder / name)
    for other in folder.glob(f"{_PREFIX}{os.geteuid()}-*"):
        if other.name != name:
            with suppress(OSError):
                _delete_if_unused(other)
    return file


def _delete_if_unused(path: Path) -> None:
    descriptor = _open_own(path)
    try:
        if time.time() - os.fstat(descriptor).st_mtime > _SECONDS_BEFORE_DELETING and _lock(descriptor, 0, 0):
            path.unlink()
    finally:
        os.close(descriptor)


def _open_own(path: Path, flags: int = 0) -> int:
    """Anyone can make a file in the temporary folder, so refuse one that another user could have prepared."""
    descriptor = os.open(path, os.O_RDWR | os.O_NOFOLLOW | flags, 0o600)
    found = os.fstat(descriptor)
    if not stat.S_ISREG(found.st_mode) or found.st_uid != os.geteuid() or found.st_nlink != 1 or found.st_mode & 0o077:
        os.close(descriptor)
        raise PermissionError(f"{path} is not this user's private file")
    return descriptor


def _lock(descriptor: int, start: int, length: int, *, wait: bool = False) -> bool:
    """False if another process has a lock on any of those bytes. A length of 0 means the whole file."""
    import fcntl  # not on Windows, which has no server that needs this file

    try:
        fcntl.lockf(descriptor, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB), length, start)
    except (BlockingIOError, PermissionError):
        return False
    return True


def _unlock(descriptor: int, start: int, length: int) -> None:
    import fcntl

    fcntl.lockf(descriptor, fcntl.LOCK_UN, length, start)


def _is_alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)  # signal 0 sends nothing
    except OSError:
        return False
    return True

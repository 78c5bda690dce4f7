"""`MultiprocessStore`, which adds up the metrics of a server's worker processes.

A scrape reaches one worker, which must answer for all. So each writes its numbers to a file in a shared folder.

A process holds a lock on `ID.alive` for as long as it lives, and the kernel frees it however the process ends. The
gauges of a dead process are left out at once. Its counts are folded into `ended.json`, so they never go down and the
folder does not grow. Nobody ever waits for a lock.
"""

import contextlib
import fcntl
import hashlib
import json
import os
import shutil
import socket
import stat
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Sequence
from pathlib import Path

from seawall._metrics.catalogue import ALL
from seawall._metrics.tally import Snapshot, width

_ENDED = "ended"
# A reader may still come upon the file of a process that was folded in a moment ago.
_ENDED_IDS_KEPT = 1000
# A process that has not written for so long is frozen, and its gauges say nothing of the present.
_FROZEN_AFTER = 30.0
_ABANDONED_AFTER = 86_400.0


class MultiprocessStore:
    def __init__(self, locate: Callable[[], Path]) -> None:
        # The 1 is the files' format. Workers of two releases may run side by side during a reload.
        self._find: Callable[[], Path] = lambda: _private_folder(locate(), "seawall-1")
        self._path = self._find()
        self._held: dict[str, int] = {}
        self._become_new()
        os.register_at_fork(after_in_child=self._become_new)

    def write(self, read_own: Callable[[], Snapshot]) -> None:
        """Reading is inside the lock, or a slow thread could replace newer counts with older ones."""
        with self._lock:
            self._hold(f"{self._id}.alive")
            self._save(self._id, read_own())

    def read(self) -> Snapshot:
        """Only what is in the files, this process's too, so that no other worker's answer can be behind this one."""
        with self._lock:
            snapshots = {each: (self._load(each)[0], self._is_current(each)) for each in self._ids()}
            # Last, because a file that has vanished since it was listed is in this one by now.
            total, ended = self._load(_ENDED)
        total.absorb((snapshots[each] for each in snapshots.keys() - ended), for_good=False)
        return total

    def fold_in_the_dead(self) -> None:
        with self._lock:
            if not self._hold("folding.turn"):
                return
            for path in self._path.glob("*.alive"):
                os.utime(path)  # or a cleaner of temporary files would take it for unused
            dead = [each for each in self._ids() if self._file(each).exists() and not self._is_alive(each)]
            if not dead:
                return
            total, ended = self._load(_ENDED)
            total.absorb(((self._load(each)[0], False) for each in set(dead).difference(ended)), for_good=True)
            self._save(_ENDED, total, [*ended[-_ENDED_IDS_KEPT:], *dead])
            for each in dead:
                for suffix in ("new", "json", "alive"):
                    self._file(each, suffix).unlink(missing_ok=True)

    def my_turn(self, job: str) -> bool:
        """True in one process, until it ends."""
        with self._lock:
            return self._hold(f"{_digest(job)}.turn")

    def close(self) -> None:
        while self._held:
            os.close(self._held.popitem()[1])

    def _become_new(self) -> None:
        self.close()
        self._id = uuid.uuid4().hex
        self._lock = threading.RLock()

    def _stay_private(self) -> None:
        """A worker that was forked from a root master becomes another user, and a cleaner may remove the folder."""
        if not _is_private(self._path):
            self.close()
            self._path = self._find()

    def _file(self, name: str, suffix: str = "json") -> Path:
        return self._path / f"{name}.{suffix}"

    def _ids(self) -> list[str]:
        return [path.stem for path in self._path.glob("*.alive")]

    def _hold(self, name: str) -> bool:
        """These locks are POSIX record locks, which a forked child does not inherit."""
        self._stay_private()
        if name in self._held:
            if os.fstat(self._held[name]).st_nlink:
                return True
            os.close(self._held.pop(name))  # start-up scripts empty the folder, some of them late
        descriptor = os.open(self._path / name, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            os.close(descriptor)
            return False
        self._held[name] = descriptor
        return True

    def _is_alive(self, process: str) -> bool:
        """Ask only about one that has written its file, as it takes its lock before that."""
        if process == self._id:
            return True  # closing any descriptor of its own file would free this process's lock
        try:
            with self._file(process, "alive").open("rb") as file:
                fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
        except FileNotFoundError:
            pass
        return False

    def _is_current(self, process: str) -> bool:
        try:
            return time.time() - self._file(process).stat().st_mtime < _FROZEN_AFTER and self._is_alive(process)
        except FileNotFoundError:
            return False

    def _save(self, name: str, snapshot: Snapshot, ended: Sequence[str] = ()) -> None:
        values = [(metric.name, labels, numbers) for (metric, labels), numbers in snapshot.values.items()]
        self._file(name, "new").write_text(json.dumps({"values": values, "ended": ended}))
        self._file(name, "new").replace(self._file(name))

    def _load(self, name: str) -> tuple[Snapshot, list[str]]:
        try:
            saved = json.loads(self._file(name).read_bytes())
        except (FileNotFoundError, ValueError):  # a power cut can leave an empty file
            return Snapshot(), []
        snapshot = Snapshot()
        for metric_name, labels, numbers in saved["values"]:
            metric = ALL.get(metric_name)
            if metric and len(labels) == len(metric.labels) and len(numbers) == width(metric):
                snapshot.values[metric, tuple(labels)] = numbers
        return snapshot, saved["ended"]


def temporary_path(master: int) -> Path:
    """A place that the workers of one server all arrive at by themselves, and that no other user can write to."""
    home = _private_folder(Path(tempfile.gettempdir()), "seawall-metrics")
    for old in home.glob("*/seawall-*"):
        with contextlib.suppress(FileNotFoundError):
            if time.time() - old.stat().st_mtime > _ABANDONED_AFTER:
                shutil.rmtree(old.parent, ignore_errors=True)
    # Containers that share a temporary folder may each have a master with the id 1.
    return home / _digest(f"{socket.gethostname()} {sys.argv} {master}")


def _private_folder(parent: Path, name: str) -> Path:
    """Another user may have taken the name first. That must neither stop the service, nor give them its files."""
    parent.mkdir(parents=True, exist_ok=True)
    first = f"{name}-{os.geteuid()}"
    if made := sorted(filter(_is_private, parent.glob(f"{first}.*"))):
        return made[0]
    number = 0
    while True:
        path, number = parent / f"{first}.{number}", number + 1
        try:
            path.mkdir(mode=0o700)
        except FileExistsError:
            if _is_private(path):  # another worker has just made it
                return path
            continue
        if not _is_private(path):
            path.rmdir()
            raise PermissionError(f"{parent} cannot hold a private folder")
        return path


def _is_private(path: Path) -> bool:
    try:
        found = path.lstat()
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and found.st_uid == os.geteuid() and not found.st_mode & 0o077


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:20]

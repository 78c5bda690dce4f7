"""Runs a periodic task in each of a server's worker processes, and finds out whether this process is one of them."""

import logging
import os
import sys
import threading
import traceback
from collections.abc import Callable
from typing import NamedTuple

from seawall._util import events
from seawall._util.forks import after_fork
from seawall._util.text import describe_error

_WORKER_FRAMES = {("gunicorn.arbiter", "spawn_worker"), ("uvicorn._subprocess", "subprocess_started")}
_PAUSE_AFTER_ERROR = 1.0
_STEP_BEFORE_FORK_SECONDS = 0.5

# Set in a process that is known to be one of its parent's workers, though the stack does not show it.
is_declared_worker = False


class Role(NamedTuple):
    """`master` is the process id of the server that runs several workers, if there is one."""

    master: int | None

    @classmethod
    def of_this_process(cls) -> "Role":
        """Neither gunicorn nor uvicorn tells the application that it is one of several, but the stack does."""
        frames = {
            (str(frame.f_globals.get("__name__")), frame.f_code.co_name)
            for top in sys._current_frames().values()
            for frame, _ in traceback.walk_stack(top)
        }
        if is_declared_worker or frames & _WORKER_FRAMES:
            return cls(os.getppid())
        return cls(os.getpid() if any(module == "gunicorn.app.base" for module, _ in frames) else None)

    @property
    def serves(self) -> bool:
        """A master that preloads the application has its dependencies too, but never calls them."""
        return self.master != os.getpid()


class Repeater:
    """Calls `step` from a thread, here and in each forked child. `step` returns the seconds until its next call."""

    def __init__(self, what: str, step: Callable[[], float], role: Role) -> None:
        self._what, self._step, self._role = what, step, role
        self._stopped = threading.Event()
        self._start()
        after_fork(self._start, before=self._let_step_end)

    def stop(self) -> None:
        self._stopped.set()
        self._let_step_end()

    def _start(self) -> None:
        self._stepping = threading.Lock()
        if self._role.serves and not self._stopped.is_set():
            self._stopped = threading.Event()
            threading.Thread(target=self._run, name="seawall-metrics", daemon=True).start()

    def _run(self) -> None:
        pause = 0.0
        while not self._stopped.wait(pause):
            try:
                with self._stepping:
                    pause = self._step()
            except Exception as error:
                pause = _PAUSE_AFTER_ERROR
                warn(self._what, error)

    def _let_step_end(self) -> None:
        """A step may hold a lock that a child could never take. One that lasts longer than this is only waiting."""
        if self._stepping.acquire(timeout=_STEP_BEFORE_FORK_SECONDS):
            self._stepping.release()


def warn(what: str, error: Exception | str) -> None:
    cause = error if isinstance(error, str) else describe_error(error)
    events.log(logging.WARNING, ("metrics", what), f"metrics: {what} failed: {cause}")

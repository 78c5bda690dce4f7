"""Starts the servers of one stack as processes, gathers their notes, and sees to it that they end."""

import contextlib
import json
import math
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator
from typing import IO, Any

from seawall._drill.errors import DrillError
from seawall._drill.load import LOOPBACK
from seawall._drill.scale import CAPACITY
from seawall._drill.scenarios import UNPROTECTED, Trial

_LONGEST_WAIT = 120.0


class NodeProcess:
    """The drill's end of one `seawall._drill.node` process."""

    def __init__(self, role: str, process: "subprocess.Popen[bytes]", log: IO[bytes]) -> None:
        self.role, self._process, self._log = role, process, log
        self.arrivals: list[float] = []
        self.longest_stall = self.busiest = 0.0
        self.latest: dict[str, Any] = {}
        self._has_ended = False
        self._news = threading.Condition()

    @classmethod
    @contextlib.contextmanager
    def running(cls, role: str) -> Iterator["NodeProcess"]:
        # Its own session keeps the terminal's Ctrl-C from it, and -P keeps the user's folder off its import path.
        command, pipe = [sys.executable, "-P", "-m", "seawall._drill.node"], subprocess.PIPE
        with (
            tempfile.TemporaryFile() as log,
            subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=log, start_new_session=True) as process,
        ):
            node = cls(role, process, log)
            reader = threading.Thread(target=node._read_notes, daemon=True)
            reader.start()
            try:
                yield node
            finally:
                process.kill()
                process.wait()
                reader.join()

    @property
    def url(self) -> str:
        return f"http://{LOOPBACK}:{self.port}"

    @property
    def port(self) -> int:
        self.wait_for(lambda latest: "port" in latest)
        return int(self.latest["port"])

    def order(self, **order: object) -> None:
        assert self._process.stdin is not None
        with contextlib.suppress(BrokenPipeError):  # the next wait says why it ended
            os.write(self._process.stdin.fileno(), json.dumps(order).encode() + b"\n")

    def wait_for(self, condition: Callable[[dict[str, Any]], bool]) -> None:
        with self._news:
            if not self._news.wait_for(lambda: self._has_ended or condition(self.latest), _LONGEST_WAIT):
                raise DrillError(f"the {self.role} process has not responded for {_LONGEST_WAIT:g} s")
        self.check_alive()

    def check_alive(self) -> None:
        if self._has_ended:
            code = self._process.wait()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").splitlines()[-10:]
            raise DrillError("\n".join([f"the {self.role} process ended early, with status {code}", *last_words]))

    def _read_notes(self) -> None:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            with self._news, contextlib.suppress(ValueError):  # a killed process may leave half a line
                note = json.loads(line)
                self.arrivals += note.get("arrivals", ())
                self.longest_stall = max(self.longest_stall, note.get("stall", 0.0))
                self.busiest = max(self.busiest, note.get("busy", 0.0))
                self.latest |= note
                self._news.notify_all()
        with self._news:
            self._has_ended = True
            self._news.notify_all()


class Cluster:
    """One stack's servers. `exits` ends them."""

    def __init__(self, trial: Trial, stack: str, exits: contextlib.ExitStack) -> None:
        self.trial, self.stack = trial, stack

        def start(role: str, count: int) -> list[NodeProcess]:
            return [exits.enter_context(NodeProcess.running(role)) for _ in range(count)]

        callers = trial.scale.callers
        if trial.is_overload:
            self.nodes = self.entries = self.backends = start("service", callers)
        else:
            self.backends, self._services = start("dependency", 1), start("service", callers)
            self.entries = start("gateway", callers)
            self.nodes = self.backends + self._services + self.entries

    def connect(self) -> None:
        scale = self.trial.scale
        for backend in self.backends:
            backend.order(
                stack=self.stack if self.trial.is_overload else UNPROTECTED,
                capacity=CAPACITY / len(self.backends),
                call_time=scale.call_time,
                timeout=scale.timeout,
            )
        if not self.trial.is_overload:
            for gateway, service in zip(self.entries, self._services, strict=True):
                self._point(service, self.backends[0], scale.timeout, scale.service_timeout)
                self._point(gateway, service, scale.service_timeout, scale.gateway_timeout)
        for node in self.nodes:
            node.wait_for(lambda latest: "ready" in latest)

    def begin(self, origin: float) -> None:
        """Serve. `origin` is the moment that times count from; processes of one machine share the monotonic clock."""
        trial = self.trial
        fault = None if trial.is_overload else (trial.scenario, origin + trial.onset, origin + trial.trouble_ends)
        for node in self.nodes:
            node.order(origin=origin, fault=fault)

    def wait_for_last_notes(self) -> None:
        for node in self.nodes:
            node.wait_for(lambda latest: latest.get("at", -math.inf) >= self.trial.end)

    def _point(self, caller: NodeProcess, callee: NodeProcess, call_timeout: float, request_timeout: float) -> None:
        caller.order(stack=self.stack, url=callee.url, call_timeout=call_timeout, request_timeout=request_timeout)

"""Starts the user's service with the hooks inside it, waits until it listens, and sees to it that it ends."""

import asyncio
import contextlib
import os
import re
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Collection, Sequence
from typing import IO

from seawall._drill.errors import DrillError
from seawall._drill.service import hooks, reaper
from seawall._drill.service.addresses import address_name
from seawall._drill.service.control import Control
from seawall._startup.launch import environment

START_SECONDS = 120.0
_LOG_TAIL_BYTES, _LOG_TAIL_LINES = 4000, 15
_SEAWALL_LINE = re.compile(r"^seawall\[\d+\]: (.+)", re.MULTILINE)
_LOG_BYTES_SEARCHED, _MOST_WARNINGS = 2**23, 10
# A proxy would hide the real dependencies, and one on loopback would carry traffic to hosts that nobody allowed.
_PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy")


class Service:
    """One life of the service. Its output goes to `log`."""

    def __init__(self, command: Sequence[str], control: Control, control_address: str, log: IO[bytes]) -> None:
        self._command, self._control, self._log = command, control, log
        self._groups: set[int] = set()
        self._has_hooks = False
        self._log_start = os.fstat(log.fileno()).st_size
        kept = {name: value for name, value in os.environ.items() if name.lower() not in _PROXY_VARIABLES}
        self._environment = environment(hooks.__name__, kept | {hooks.CONTROL_VARIABLE: control_address})

    @contextlib.asynccontextmanager
    async def running(self, addresses: Collection[tuple[str, int]]) -> AsyncIterator["Service"]:
        for address in addresses:
            if await _listens(address):
                raise DrillError(
                    f"something already listens on {address_name(*address)}. Stop it: the drill starts the service."
                )
        # Sessions of their own keep the terminal's Ctrl-C from both, so that they are stopped in order.
        watch = [sys.executable, "-I", "-S", reaper.__file__]
        with subprocess.Popen(
            watch, stdin=subprocess.PIPE, stdout=self._log, stderr=self._log, bufsize=0, start_new_session=True
        ) as self._reaper:
            self._process = subprocess.Popen(
                self._command,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                self._end_later(self._process.pid)
                self._control.on_process_group = self._hooks_reported
                await self._wait_until_listening(addresses)
                yield self
            finally:
                self._control.on_process_group = lambda group: None
                await asyncio.to_thread(self._stop)

    @property
    def exit_status(self) -> int | None:
        return self._process.poll()

    def check(self, *, may_have_ended: bool = False) -> None:
        """Raise if the drill cannot go on."""
        if self._control.must_stop:
            raise DrillError(self._control.must_stop)
        if (status := self.exit_status) is not None and not may_have_ended:
            hint = " It must stay in the foreground." if status == 0 else ""
            raise self.error(f"the service ended early, with status {status}.{hint}")

    def error(self, what: str) -> DrillError:
        """An error that ends with the service's last output."""
        size = os.fstat(self._log.fileno()).st_size
        tail = os.pread(self._log.fileno(), _LOG_TAIL_BYTES, max(self._log_start, size - _LOG_TAIL_BYTES))
        lines = [f"  {line}" for line in tail.decode(errors="replace").splitlines()[-_LOG_TAIL_LINES:]]
        parts = [what, *(["Its last output:", *lines] if lines else [])]
        if blocked := self._control.blocked:
            options = " ".join(f"--allow {name}" for name in blocked)
            parts.append(f"The drill kept it from {', '.join(blocked)}. If that may take this load, add {options}")
        return DrillError("\n".join(parts))

    def seawall_warnings(self) -> list[str]:
        """What `seawall run` printed, apart from the libraries that it does cover."""
        output = os.pread(self._log.fileno(), _LOG_BYTES_SEARCHED, self._log_start).decode(errors="replace")
        lines = dict.fromkeys(_SEAWALL_LINE.findall(output))
        return [line for line in lines if line.startswith("NOT") or "covered: " not in line][:_MOST_WARNINGS]

    async def _wait_until_listening(self, addresses: Collection[tuple[str, int]]) -> None:
        ends_at = time.monotonic() + START_SECONDS
        for address in addresses:
            while not await _listens(address):
                self.check()
                if time.monotonic() > ends_at:
                    raise self.error(f"nothing listens on {address_name(*address)} after {START_SECONDS:g} s.")
                await asyncio.sleep(0.05)
        if not self._has_hooks:
            raise DrillError(
                "the drill's hooks did not load, so it sent nothing. The command must start Python 3.11 or later on "
                "this machine, not in a container, and must keep PYTHONPATH."
            )

    def _hooks_reported(self, group: int) -> None:
        self._has_hooks = True
        self._end_later(group)

    def _end_later(self, group: int) -> None:
        assert self._reaper.stdin is not None
        if group not in self._groups and not self._reaper.stdin.closed:
            self._groups.add(group)
            self._reaper.stdin.write(b"%d\n" % group)

    def _stop(self) -> None:
        assert self._reaper.stdin is not None
        self._reaper.stdin.close()
        self._process.wait()
        self._reaper.wait()


async def _listens(address: tuple[str, int]) -> bool:
    try:
        _, writer = await asyncio.open_connection(*address)
    except OSError:
        return False
    writer.close()
    return True

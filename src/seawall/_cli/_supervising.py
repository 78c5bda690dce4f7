"""Runs a command that is not itself Python, such as a shell script, and checks that the hook gets into it.

Such a command may never start Python, or may start it without our environment. The hook deletes a marker file, and
until that has happened the command is not known to be protected.
"""

import os
import signal
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from seawall._cli import COULD_NOT_RUN
from seawall.auto._hook.report import say

SECONDS_UNTIL_WARNING = 5.0
SECONDS_UNTIL_STOP = 60.0
_SECONDS_TO_OBEY = 10.0
_FORWARDED = ("TERM", "INT", "QUIT", "HUP", "USR1", "USR2", "WINCH", "TTIN", "TTOU")
_FROM_THE_TERMINAL = ("INT", "QUIT", "WINCH", "TTIN", "TTOU")
_ADVICE = "Put `seawall run` directly before the Python command, inside the script or container."


def supervise(words: Sequence[str], environment: Callable[[str], dict[str, str]]) -> int:
    """Returns the exit status. `environment` is given the marker's path."""
    with tempfile.TemporaryDirectory(prefix="seawall-run-") as folder:
        marker = Path(folder, "marker")
        marker.touch()
        # The command may change to another user, who must be able to delete the marker.
        os.chmod(folder, 0o733)
        process = subprocess.Popen(words, env=environment(str(marker)), close_fds=False)
        _forward_signals(process)
        is_protected = _wait_for_hook(process, marker, words[0])
    status = process.wait()
    if status < 0 and is_protected:
        _end_by_signal(-status)
    return (status if status >= 0 else 128 - status) or (0 if is_protected else COULD_NOT_RUN)


def _wait_for_hook(process: "subprocess.Popen[bytes]", marker: Path, name: str) -> bool:
    has_ended = _ends_within(process, SECONDS_UNTIL_WARNING)
    if not has_ended and marker.exists():
        say(f"{name} has not started a Python that Seawall can get into yet, so nothing is protected so far")
        has_ended = _ends_within(process, SECONDS_UNTIL_STOP - SECONDS_UNTIL_WARNING)
    if not marker.exists():
        return True
    say(f"{'' if has_ended else 'stopping: '}{name} started no Python that Seawall could get into. {_ADVICE}")
    process.terminate()
    if not _ends_within(process, _SECONDS_TO_OBEY):
        process.kill()
    return False


def _ends_within(process: "subprocess.Popen[bytes]", seconds: float) -> bool:
    with suppress(subprocess.TimeoutExpired):
        process.wait(seconds)
    return process.returncode is not None


def _forward_signals(process: "subprocess.Popen[bytes]") -> None:
    def forward(number: int, frame: object) -> None:
        # A terminal signals both processes, and many servers take a second Ctrl-C to mean "stop at once".
        if not (signal.Signals(number).name[3:] in _FROM_THE_TERMINAL and _is_in_the_foreground()):
            process.send_signal(number)

    for name in _FORWARDED:
        if hasattr(signal, f"SIG{name}"):
            signal.signal(getattr(signal, f"SIG{name}"), forward)


def _is_in_the_foreground() -> bool:
    if os.name != "posix":
        return True
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return False


def _end_by_signal(number: int) -> None:
    """End as the command did, so that whoever waits for this process sees the same."""
    with suppress(OSError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)

"""Runs `seawall drill` as a process, and looks at the processes that it starts."""

import contextlib
import signal
import subprocess
import sys

from tests.support.processes import program


@contextlib.contextmanager
def drill(*arguments, **popen):
    words = [sys.executable, "-m", "seawall", "drill", *map(str, arguments)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    # A test run in the background ignores SIGINT, and its children would too.
    popen["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(words, process_group=0, **pipes, **popen) as process:
        try:
            yield process
        finally:
            process.kill()


def ps(*options):
    words = [program("ps", package="procps"), *options]
    return [line.split() for line in subprocess.run(words, capture_output=True, text=True).stdout.splitlines()]


def servers_of(process):
    return [int(pid) for pid, parent in ps("-A", "-o", "pid=", "-o", "ppid=") if int(parent) == process.pid]


def still_running(pids):
    return [state for [state] in ps("-o", "stat=", "-p", ",".join(map(str, pids))) if not state.startswith("Z")]

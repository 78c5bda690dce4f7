"""Servers that a test starts on a free loopback port, and may kill and start again."""

import contextlib
import fcntl
import glob
import os
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time

import pytest

# These are below the ports that the kernel hands out, so no client's connection or bind to port 0 can take one.
_PORTS = range(10_000, 32_000)
# A process reserves a port until it ends, by locking the byte at that offset. Its own locks never refuse it.
_RESERVATIONS = os.open(f"{tempfile.gettempdir()}/seawall-test-ports-{os.getuid()}", os.O_RDWR | os.O_CREAT, 0o600)
_reserved_here = set()


def free_port(in_a_row=1):
    """A loopback port, or the first of several, that no other test takes, even while its server is stopped."""
    for first in random.SystemRandom().choices(_PORTS, k=1000):
        ports = range(first, first + in_a_row)
        if _reserved_here.isdisjoint(ports):
            with contextlib.suppress(OSError):
                fcntl.lockf(_RESERVATIONS, fcntl.LOCK_EX | fcntl.LOCK_NB, in_a_row, first)
                _reserved_here.update(ports)
                for port in ports:
                    with socket.socket() as probe:
                        probe.bind(("127.0.0.1", port))
                return first
    raise AssertionError("found no free port")


def program(name, *, package):
    """The path of a server's program. Without it the test is skipped, or fails in CI."""
    folders = [os.environ["PATH"], "/usr/sbin", *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
    if path := shutil.which(name, path=os.pathsep.join(folders)):
        return path
    unavailable(f"{name} is missing: install the package {package}")


def unavailable(reason):
    """Skip the test, or fail it in CI."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason)
    pytest.skip(reason)


def wait_until(condition, *, timeout=30, what="the condition"):
    """Poll until `condition()` is truthy, and return its value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > give_up:
            raise AssertionError(f"waited {timeout} s in vain for {what}")
        time.sleep(0.02)
    return value


def accepts(port):
    with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port), timeout=1):
        return True
    return False


class Server:
    """A process group that listens on `port`. `ready` replaces the test that the port accepts connections."""

    def __init__(self, command, port, *, ready=None, start_timeout=60, **popen):
        self.command, self.port, self.popen = [str(word) for word in command], port, popen
        self.ready, self.start_timeout = ready or (lambda: accepts(port)), start_timeout
        self.log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - lives as long as the server
        self.process = None

    def start(self):
        self.process = subprocess.Popen(
            self.command, stdin=subprocess.DEVNULL, stdout=self.log, stderr=self.log, process_group=0, **self.popen
        )

        def started():
            assert self.process.poll() is None, f"{self.command[0]} ended at once:\n{self.output()}"
            return self.ready()

        try:
            wait_until(started, timeout=self.start_timeout, what=f"{self.command[0]} to start")
        except BaseException:
            self.kill()
            raise
        return self

    def signal(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def kill(self):
        self.signal(signal.SIGKILL)
        self.process.wait()

    def output(self):
        self.log.seek(0)
        return self.log.read().decode(errors="replace")

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.kill()
        self.log.close()

"""What `seawall run` or `protect` was given, checked."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from seawall._calls.deadline_only import DeadlineOnlyDependency
from seawall._server.admission import Admission, AdmissionOptions
from seawall._server.routes import Route
from seawall._util.validation import Duration


@dataclass(frozen=True)
class RunSettings:
    timeout: float
    routes: Mapping[str, Route] | None
    observe_only: bool
    metrics: tuple[str, int] | None
    redis: str | None

    @property
    def middleware_options(self) -> AdmissionOptions:
        return {"timeout": self.timeout, "routes": self.routes, "observe_only": self.observe_only}


# Set before any library is patched.
current: RunSettings


def checked(
    timeout: Duration, routes: Mapping[str, Route] | None, observe_only: bool, metrics: str | None, redis: str | None
) -> RunSettings:
    """Raise now whatever would otherwise fail the first request: a wrong option or settings file."""
    seconds = Admission(timeout=timeout, routes=routes, observe_only=observe_only).timeout
    DeadlineOnlyDependency("seawall run", observe_only=observe_only)
    if redis is not None and urlsplit(redis).scheme not in ("redis", "rediss", "unix"):
        raise ValueError("the URL for overrides must begin with redis://, rediss:// or unix://")
    return RunSettings(seconds, routes, observe_only, None if metrics is None else _address(metrics), redis)


def from_command(options: Mapping[str, Any]) -> RunSettings:
    """The settings for the options of `seawall run`, which reach the service as JSON."""
    routes = {pattern: Route(timeout=seconds) for pattern, seconds in options["routes"].items()}
    return checked(options["timeout"], routes or None, options["observe_only"], options["metrics"], options["redis"])


def _address(text: str) -> tuple[str, int]:
    host, _, port = str(text).strip().rpartition(":")
    if not (port.isascii() and port.isdigit() and 0 < int(port) < 65536) or "/" in host:
        raise ValueError(f'the address for metrics is a port, or a host and port as in "0.0.0.0:9464", not {text!r}')
    return host.strip("[]") or "127.0.0.1", int(port)

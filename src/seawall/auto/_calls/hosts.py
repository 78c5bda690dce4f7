"""The dependency of each host that the service has called."""

import re
import threading
from functools import lru_cache
from urllib.parse import urlsplit

from seawall._calls import config
from seawall._calls.deadline_only import DeadlineOnlyDependency, has_own_timeout
from seawall._calls.dependency import outside_settings
from seawall._policies.event_loop_breaker import EventLoopBreaker
from seawall._util.forks import after_fork
from seawall.auto import _patching, _process, _settings

# Users can choose the hosts, as with webhooks, and each name is a series in the metrics.
MOST_HOSTS = 200
OTHER_HOSTS = "other-hosts"
_LONGEST_NAME = 260
_HTTP_URL = re.compile(r"(?is)https?://(?:[^/?#]*@)?(?P<authority>[^/?#]*)(?P<target>.*)")


class Host:
    def __init__(self, name: str) -> None:
        self.dependency = DeadlineOnlyDependency(name, observe_only=_settings.current.observe_only)
        self.has_own_timeout = has_own_timeout(self.dependency)


_hosts: dict[str, Host] = {}
_event_loop_breakers: dict[str, EventLoopBreaker] = {}
_lock = threading.RLock()


@lru_cache(maxsize=MOST_HOSTS)
def name_of(host: str, port: int | None) -> str:
    """The host, with its port unless that is 80 or 443."""
    host = host.lower().strip("[]").rstrip(".")
    if ":" in host:
        host = f"[{host}]"
    return host if port in (None, 80, 443) else f"{host}:{port}"


def split_url(url: str) -> tuple[str, int | None, str] | None:
    """The host, port and path of an HTTP URL, or None if it is not one."""
    if (parts := _HTTP_URL.match(url)) is None or (address := _address_of(parts["authority"])) is None:
        return None
    return *address, parts["target"]


@lru_cache(maxsize=MOST_HOSTS)
def _address_of(authority: str) -> tuple[str, int | None] | None:
    try:
        parts = urlsplit(f"//{authority}")
        return (parts.hostname, parts.port) if parts.hostname else None
    except ValueError:
        return None


def host_named(name: str) -> Host:
    """Once the table is full, new hosts share one dependency, which still keeps a breaker for each of them."""
    if (host := _hosts.get(name)) is not None:
        return host
    is_fit = 0 < len(name.strip()) <= _LONGEST_NAME and name.isprintable()
    if not is_fit or (len(_hosts) >= MOST_HOSTS and not _is_configured(name)):
        name = OTHER_HOSTS
    with _lock:
        if name not in _hosts:
            if not _hosts:
                _patching.on_undo(_forget)
            _hosts[name] = Host(name)
    _process.begin_work()
    return _hosts[name]


def event_loop_breaker(name: str) -> EventLoopBreaker:
    with _lock:
        if name not in _event_loop_breakers:
            if len(_event_loop_breakers) >= MOST_HOSTS:
                del _event_loop_breakers[next(iter(_event_loop_breakers))]
            _event_loop_breakers[name] = EventLoopBreaker(_settings.current.timeout)
        return _event_loop_breakers[name]


def _is_configured(name: str) -> bool:
    """Whether the settings file or a variable speaks of this host. Look-alikes of it must not fill the table."""
    wanted = config.comparable(name)
    is_named = any(config.comparable(entry.dependency) == wanted for entry in config.entries(*outside_settings()))
    return is_named and len(_hosts) < 2 * MOST_HOSTS


def _forget() -> None:
    _hosts.clear()
    _event_loop_breakers.clear()


def _after_fork() -> None:
    global _lock
    _lock = threading.RLock()
    _event_loop_breakers.clear()


after_fork(_after_fork)

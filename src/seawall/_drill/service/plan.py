"""The routes that a drill loads, from the command line or a TOML plan file, and what a good answer to each is."""

import itertools
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

from seawall._drill.errors import DrillError
from seawall._drill.load import LoadTarget
from seawall._drill.service.addresses import address_name, is_loopback

SLOWEST_RATE, FASTEST_RATE = 1, 50
MOST_ROUTES = 20
PROBE_RATE = 4  # Several probes must fall inside a blip.

_COUNTER = "{n}"
# One counter serves every route and run, so that no cache has seen a request before.
_numbers = itertools.count(1)

_VARIABLE = re.compile(r"\$\{(\w+)\}")
_TOKEN = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_THE_DRILL = ("content-length", "transfer-encoding", "connection")
_KEYS: dict[str, tuple[tuple[type, ...], str]] = {
    "url": ((str,), "text"),
    "name": ((str,), "text"),
    "method": ((str,), "text"),
    "headers": ((dict,), "a table"),
    "body": ((str,), "text"),
    "json": ((dict, list), "a table or an array"),
    "status": ((int,), "a whole number"),
    "contains": ((str,), "text"),
    "rate": ((int, float), "a number"),
    "probe": ((bool,), "true or false"),
}


@dataclass(frozen=True)
class PlannedRoute:
    """One kind of request. With no `status`, any 2xx is good. `name` is all that reports show of it."""

    name: str
    url: str = field(repr=False)
    rate: float
    method: str = "GET"
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    body: str = field(default="", repr=False)
    status: int | None = None
    contains: str = ""
    is_probe: bool = False

    @property
    def address(self) -> tuple[str, int]:
        parts = urlsplit(self.url)
        return parts.hostname or "", parts.port or 80

    @property
    def target(self) -> LoadTarget:
        # Each request has a connection of its own, as it would from a different user. That spreads them over workers.
        return LoadTarget(*self.address, self.request, self.accepts, keep_alive=False)

    def request(self) -> bytes:
        number, parts = str(next(_numbers)), urlsplit(self.url)
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        path = quote(path.replace(_COUNTER, number), safe="%/?:@!$&'()*+,;=[]")
        body = self.body.replace(_COUNTER, number).encode()
        headers = {"host": address_name(*self.address), "user-agent": "seawall-drill", "accept": "*/*"}
        headers |= {name: value.replace(_COUNTER, number) for name, value in self.headers.items()}
        if body or self.method != "GET":
            headers["content-length"] = str(len(body))
        lines = [f"{self.method} {path} HTTP/1.1", *(f"{name.title()}: {value}" for name, value in headers.items())]
        return "\r\n".join([*lines, "Connection: close", "", ""]).encode() + body

    def accepts_status(self, status: int) -> bool:
        return 200 <= status < 300 if self.status is None else status == self.status

    def accepts(self, status: int, body: bytes) -> bool:
        return self.accepts_status(status) and self.contains.encode() in body


def routes_from(gets: Sequence[str], probes: Sequence[str], plan: Path | None, rate: float) -> list[PlannedRoute]:
    routes = [_route({"url": url}, rate, "--get") for url in gets]
    routes += _read_plan(plan, rate) if plan else []
    routes += [_route({"url": url, "probe": True}, rate, "--probe") for url in probes]
    if all(route.is_probe for route in routes):
        raise DrillError("name at least one route that is not a probe, with --get URL or --plan FILE")
    if len(routes) > MOST_ROUTES:
        raise DrillError(f"a drill takes up to {MOST_ROUTES} routes, and this one has {len(routes)}")
    named: dict[str, PlannedRoute] = {}
    for route in routes:
        names = itertools.chain([route.name], (f"{route.name} ({number})" for number in itertools.count(2)))
        name = next(name for name in names if name not in named)
        named[name] = replace(route, name=name)
    return list(named.values())


def _read_plan(path: Path, rate: float) -> list[PlannedRoute]:
    try:
        plan = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except UnicodeDecodeError:
        raise DrillError(f"{path} is not UTF-8 text, which TOML requires") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise DrillError(f"{path} is not valid TOML: {error}") from None
    plan = _lower_keys(plan)
    tables = plan.pop("route", None)
    if plan:
        raise DrillError(f"{path}: unknown key {next(iter(plan))!r}. Each route goes under a [[route]] line.")
    if not (isinstance(tables, list) and tables and all(isinstance(table, dict) for table in tables)):
        raise DrillError(f"{path} has no routes. Each goes under a [[route]] line.")
    routes = []
    for number, table in enumerate(tables, 1):
        where = f"{path}, route {number}"
        routes.append(_route(_lower_keys(table), rate, where, expand=True))
    return routes


def _lower_keys(table: dict[str, Any]) -> dict[str, Any]:
    return {key.lower(): value for key, value in table.items()}


def _route(table: dict[str, Any], usual_rate: float, where: str, *, expand: bool = False) -> PlannedRoute:
    try:
        _check_keys(table)
        # The name is taken before variables are filled in, and has no query, since either may hold a secret.
        path = re.sub(r"^\w+://[^/?#]*|[?#].*", "", table["url"].strip()) or "/"
        return _checked_route(_with_variables(table) if expand else table, path, usual_rate)
    except ValueError as error:
        raise DrillError(f"{where}: {error}") from None


def _check_keys(table: dict[str, Any]) -> None:
    for key, value in table.items():
        if key not in _KEYS:
            raise ValueError(f"unknown key {key!r}. The keys are {', '.join(_KEYS)}.")
        types, description = _KEYS[key]
        if type(value) not in types:
            raise ValueError(f"{key} must be {description}")
    if "url" not in table:
        raise ValueError("url is missing")
    if "body" in table and "json" in table:
        raise ValueError("give body or json, not both")


def _with_variables(value: Any) -> Any:
    def variable(match: re.Match[str]) -> str:
        if not os.environ.get(match[1]):
            raise ValueError(f"the environment variable {match[1]} is not set, or is empty")
        return os.environ[match[1]]

    if isinstance(value, dict):
        return {key: _with_variables(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_with_variables(each) for each in value]
    return _VARIABLE.sub(variable, value) if isinstance(value, str) else value


def _checked_route(table: dict[str, Any], path: str, usual_rate: float) -> PlannedRoute:
    url, is_probe, status = table["url"].strip(), table.get("probe", False), table.get("status")
    _check_url(url)
    headers, body = _checked_headers(table.get("headers", {})), table.get("body", "")
    if "json" in table:
        body = json.dumps(table["json"], default=str)
        headers.setdefault("content-type", "application/json")
    method = table.get("method", "POST" if body else "GET").strip().upper()
    if not _TOKEN.fullmatch(method) or method in ("HEAD", "CONNECT"):
        raise ValueError(f"the drill cannot send the method {method!r}")
    rate = table.get("rate", PROBE_RATE if is_probe else usual_rate)
    if not SLOWEST_RATE <= rate <= FASTEST_RATE:
        raise ValueError(f"rate must be from {SLOWEST_RATE} to {FASTEST_RATE} requests a second, not {rate}")
    if status is not None and not 200 <= status < 500:
        raise ValueError(f"status must be from 200 to 499, not {status}")
    name = table.get("name", "").strip() or f"{method} {path}"
    return PlannedRoute(name, url, rate, method, headers, body, status, table.get("contains", ""), is_probe)


def _check_url(url: str) -> None:
    parts = urlsplit(url)
    if parts.scheme != "http" or not parts.hostname or parts.port == 0 or parts.netloc.endswith(":"):
        raise ValueError("the URL must have the form http://127.0.0.1:8000/path")
    if not is_loopback(parts.hostname):
        raise ValueError(f"{parts.hostname} is not loopback. A drill loads only a service on this machine.")
    if parts.username is not None:
        raise ValueError("put credentials in a plan file's Authorization header, not in the URL")


def _checked_headers(given: dict[str, Any]) -> dict[str, str]:
    headers = {}
    for name, value in given.items():
        if not _TOKEN.fullmatch(name) or type(value) not in (str, int) or not str(value).isprintable():
            raise ValueError(f"the header {name!r} needs a plain name, and one line of text as its value")
        if name.lower() in _SET_BY_THE_DRILL:
            raise ValueError(f"leave out the header {name}, which the drill sets")
        headers[name.lower()] = str(value)
    return headers

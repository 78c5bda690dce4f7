"""The calls that leave the process, and which functions lead to them."""

import ast
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from seawall._check.model.libraries import VERBS, Library, is_one_of, libraries, library_of, unlisted_library
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import Scope, inner_call, scope_of
from seawall._check.model.syntax import Region, argument, dotted, find, last_name, receiver
from seawall._check.model.values import UNKNOWN, Foreign, Instance
from seawall._check.reading.versions import Versions

_MOST_HOPS = 4
_MOST_PER_FUNCTION = 12
_UNSAFE_VERBS = {"post", "patch"}
_RUNNERS = {
    **dict.fromkeys(["to_thread", "run_in_threadpool", "run_sync", "submit", "spawn", "call", "acall"], 0),
    "run_in_executor": 1,
}
"""Functions that call one of their arguments with the rest, and that argument's position."""


@dataclass(frozen=True, eq=False)
class Outbound:
    call: ast.Call
    library: Library
    routes: tuple[Foreign, ...]
    """Each way in which the callee may have been reached."""
    makes_client: bool = False
    clients: tuple[ast.Call, ...] = ()
    dependency: str = ""
    verbs: frozenset[str] = frozenset()
    url: str = ""
    carrier: ast.Call | None = None
    """The Seawall client that an SDK was given to make its requests with."""

    @property
    def scope(self) -> Scope:
        return scope_of(self.call)

    @cached_property
    def publishes(self) -> bool:
        return self._is(self.library.publishes)

    @cached_property
    def receives(self) -> bool:
        return self._is(self.library.receives)

    @cached_property
    def writes(self) -> bool:
        """Whether doing it twice may have two effects."""
        return self.publishes or self._is(self.library.writes) or bool(self.verbs & _UNSAFE_VERBS)

    def _is(self, pattern: str) -> bool:
        paths = [route.path for route in self.routes] or [f".{last_name(self.call)}"]
        return not self.makes_client and any(re.search(rf"\.({pattern})$", path) for path in paths)


@dataclass(frozen=True)
class Reach:
    """A call in some region, and the outbound call to which it leads after `hops` of the project's functions."""

    site: ast.Call
    outbound: Outbound
    hops: int = 0


class Outbounds:
    def __init__(self, scopes: list[Scope], reader: Reader, versions: Versions, imported: set[str]) -> None:
        self._reader = reader
        self._versions = versions
        in_use = (each for each in libraries()[::-1] if imported.intersection(each.modules))
        self._by_method = {method: library for library in in_use for method in library.methods}
        self.at = {call: found for scope in scopes for call in scope.calls if (found := self._recognise(call))}
        self._handed = {call: found for scope in scopes for call in scope.calls if (found := self._handed_over(call))}
        self.at.update((outbound.call, outbound) for outbound in self._handed.values())
        self.calls = [outbound for outbound in self.at.values() if not outbound.makes_client]
        self._below: dict[Scope, dict[Outbound, int]] = defaultdict(dict)
        layer = [(outbound.scope, outbound) for outbound in sorted(self.calls, key=lambda each: each.library.guessed)]
        for hops in range(1, _MOST_HOPS + 1):
            layer = [above for scope, outbound in layer for above in self._note(scope, outbound, hops)]

    def _note(self, scope: Scope, outbound: Outbound, hops: int) -> Iterator[tuple[Scope, Outbound]]:
        known = self._below[scope]
        if outbound not in known and len(known) < _MOST_PER_FUNCTION:
            known[outbound] = hops
            yield from ((scope_of(call), outbound) for call in self._reader.callers.get(scope, []))

    def reached(self, region: Region) -> list[Reach]:
        return [reach for call in find(region, ast.Call) for reach in self.through(call)]

    def through(self, call: ast.Call) -> list[Reach]:
        if outbound := self.at.get(call) or self._handed.get(call):
            return [] if outbound.makes_client else [Reach(call, outbound)]
        functions = self._reader.targets.get(call, [])
        if last_name(call) in ("to_thread", "run_in_threadpool", "run_in_executor", "run_sync"):
            functions = [function for given in call.args[:2] for function in self._reader.functions(given)]
        return [reach for function in functions for reach in self.below(function, call)]

    def below(self, function: Scope, site: ast.Call) -> list[Reach]:
        """What a function reaches, when `site` hands it to a thread or a task."""
        return [Reach(site, *pair) for pair in self._below.get(function, {}).items()]

    def is_write(self, reach: Reach) -> bool:
        """A wrapper that takes the HTTP method as an argument writes only where it is asked to."""
        outbound = reach.outbound
        if outbound.library.kind != "http" or reach.hops == 0 or len(outbound.verbs) == 1:
            return outbound.writes
        given = [*reach.site.args[:2], argument(reach.site, "method")]
        asked = {text.lower() for each in given for text in self._reader.strings(each)}
        return bool(_UNSAFE_VERBS & {*asked, last_name(reach.site).strip("_")})

    def _handed_over(self, call: ast.Call) -> Outbound | None:
        position = _RUNNERS.get(last_name(call))
        if position is None or len(call.args) <= position or not self._reader.foreign(call.args[position]):
            return None
        return None if isinstance(call.args[position], ast.Call) else self._recognise(inner_call(call, position))

    def _unlisted(self, call: ast.Call) -> Outbound | None:
        """A method of what looks like an SDK's client. To pass over it would be to vouch for it."""
        for route in self._reader.foreign(call.func):
            maker, _, method = route.path.partition("().")
            if len(route.calls) != 1 or route.subclass or not re.fullmatch(r"(?!a?close|_|set_|add_)[\w.]+", method):
                continue
            has_key = any(is_one_of("credentials", keyword.arg or "") for keyword in route.calls[0].keywords)
            is_client = is_one_of("sdk_clients", maker) or (has_key and re.search(r"\.[A-Z]\w+$", maker))
            if is_client and (library := unlisted_library(maker.partition(".")[0])):
                return Outbound(call, library, (route,), clients=route.calls, dependency=library.name)
        return None

    def _recognise(self, call: ast.Call) -> Outbound | None:
        matches = [(route, match) for route in self._reader.foreign(call.func) if (match := library_of(route.path))]
        if not matches:
            library = self._by_method.get(last_name(call))
            if library and self._may_be(call, library):
                return Outbound(call, library, (), dependency=library.name)
            return self._unlisted(call)
        library, makes_client = matches[0][1]
        routes = tuple(route for route, match in matches if match[0] is library)
        made = (each for route in routes for each in route.calls if self._makes_client(each, route))
        clients = (call,) if makes_client else tuple(dict.fromkeys(made))
        if library.local and any(self._is_local(client, library.local) for client in clients):
            return None
        if library.package:
            library = library.at(self._versions.oldest(library.package, scope_of(call).source.path))
        verbs, url = self._request(call) if library.kind == "http" and not makes_client else (frozenset[str](), "")
        name = self._dependency(call, library, routes[0], clients, url)
        given = (value for client in clients for value in self._reader.foreign(argument(client, "http_client")))
        carrier = next((value.calls[0] for value in given if value.path.startswith("seawall.") and value.calls), None)
        clients += (carrier,) if carrier else ()
        return Outbound(call, library, routes, makes_client, clients, name, verbs, url, carrier)

    def _is_local(self, client: ast.Call, pattern: str) -> bool:
        shown = [self._reader.text(given) for given in client.args[:2]]
        return re.search(pattern, " ".join(shown), re.IGNORECASE) is not None

    def _makes_client(self, call: ast.Call, route: Foreign) -> bool:
        if route.subclass and route.subclass in self._reader.values(call.func):
            return True
        return any((match := library_of(callee.path)) and match[1] for callee in self._reader.foreign(call.func))

    def _may_be(self, call: ast.Call, library: Library) -> bool:
        """Whether a method known by its name alone may be the library's and not a namesake."""
        target = receiver(call)
        if target is None or call in self._reader.targets or re.search("pool", dotted(target), re.IGNORECASE):
            return False
        values = self._reader.values(target)
        if library.receivers:
            is_actor = any(isinstance(value, Scope) and value.decorated("actor") for value in values)
            return is_actor or (UNKNOWN in values and bool(re.search(library.receivers, dotted(target).lower())))
        local = ("seawall", "multiprocessing", "billiard", "gevent", "pyautogui", "pygame")
        if any(isinstance(value, Foreign) and value.path.startswith(local) for value in values):
            return False
        return UNKNOWN in values or not all(isinstance(value, Instance) for value in values)

    def _request(self, call: ast.Call) -> tuple[frozenset[str], str]:
        name = last_name(call) if last_name(call) in VERBS else self._reader.path(call.func).rpartition(".")[2]
        if name in VERBS:
            return frozenset([name]), self._reader.text(argument(call, "url", 0))
        if name in ("request", "stream"):
            verbs = {text.lower() for text in self._reader.strings(argument(call, "method", 0))}
            literal = isinstance(argument(call, "method", 0), ast.Constant)
            return frozenset(verbs if literal else {*verbs, "?"}), self._reader.text(argument(call, "url", 1))
        url = argument(call, "url", 0)
        requests = [call, *(made for value in self._reader.foreign(url) for made in value.calls[:1])]
        verbs = {text.lower() for each in requests for text in self._reader.strings(argument(each, "method"))}
        if not verbs and name == "urlopen":
            verbs = {"post" if any(argument(each, "data", 1) for each in (requests[-1], call)) else "get"}
        return frozenset(verbs), self._reader.text(url)

    def _dependency(
        self, call: ast.Call, library: Library, route: Foreign, clients: tuple[ast.Call, ...], url: str
    ) -> str:
        first = next((client.args[0] for client in clients if client.args), None)
        if library.protected:
            made = (each for given in clients for each in self._reader.foreign(argument(given, "dependency", 0)))
            return next((self._reader.text(argument(v.calls[0], "name", 0)) for v in made if v.calls), library.name)
        if library.kind == "http":
            bases = [self._reader.text(argument(client, "base_url")) for client in clients]
            path = scope_of(call).source.path
            return next(filter(None, map(host_of, [url, *bases])), f"HTTP from {path.parent.name}/{path.name}")
        if library.kind == "rpc" and (stub := re.search(r"(\w+)Stub", route.path)):
            return f"gRPC {stub[1]}"
        if library.name == "boto3" and (services := self._reader.strings(first)):
            return f"AWS {services[0]}"
        return library.name


def host_of(url: str) -> str:
    """The host without its credentials, or the name of the setting that holds the address."""
    if host := re.match(r"\w+://(?:[^/]*@)?([\w.-]+(?::\d+)?)(?:[/?{]|$)", url):
        return host[1]
    setting = re.match(r"(?:\w+://)?\{([A-Z][A-Z\d_]+)\}", url)
    return setting[1] if setting and not re.fullmatch("(API_|BASE_)*(URL|URI|HOST|ENDPOINT)", setting[1]) else ""

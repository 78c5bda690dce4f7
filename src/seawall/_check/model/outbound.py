"""The calls that leave the process, and which functions lead to them."""

import ast
import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

from seawall._check.model.calls import RUNNERS, CallGraph
from seawall._check.model.intent import is_sender, is_transport
from seawall._check.model.libraries import (
    IMPLIED,
    INJECTED_HTTP,
    VERBS,
    Library,
    import_names,
    is_one_of,
    is_remote_error_of,
    libraries,
    library_of,
    raiser_of,
    table,
    unlisted_library,
)
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, inner_call, scope_of
from seawall._check.model.summaries import Chain, Summary
from seawall._check.model.syntax import (
    Region,
    ancestors,
    argument,
    dotted,
    enclosing,
    find,
    holds,
    last_name,
    parent,
    receiver,
    walk,
    words,
)
from seawall._check.model.unlisted_sdks import is_client_method, is_resource_method, packages_given_keys
from seawall._check.model.values import UNKNOWN, Foreign, Instance
from seawall._check.model.variables import only_binding_of
from seawall._check.reading.versions import Versions

_MOST_PER_FUNCTION = 8
MOST_READ = 20
"""How many of the functions on the way to a call are read for their handlers."""
_UNSAFE_VERBS = {"post", "patch"}
_ANY_VERB = ("request", "send_request")
_ASYNC = r"\baio|[aA]sync(?!Result)|^motor|^tornado|\.a(invoke|stream|batch|create|completion|embed\w*)$"
_SENDS = r"(send|deliver)(_\w+)?"
_MESSAGES = r"msg|message"
_MAILS = r"[\w.]+\.send_(\w+_)?(e?mail|sms)"
_FETCHES = r"(fetch|retrieve|search|download|list)(_\w+)?|(?<!\(\)\.)get(?!\w*(url|uri|link|header|name))(_\w+)?"
_LOOPBACK = r"127\.0\.0\.1|localhost|::1|0\.0\.0\.0"
_PAYMENT_PATH = r"(?i)(?<![a-z])(charge|payment|pay|payout|refund|transfer|capture|payment.?intent|withdrawal)s?/?$"
_PAYMENT_FUNCTION = (
    r"_*((do|make|create|execute|process|send|issue|submit|capture)_(\w+_)?(payment|charge|payout|refund)"
    r"|charge(_\w+)?|(\w+_or_)?refund(_\w+)?|pay)"
)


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
    def scope(self) -> LexicalScope:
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
        named = self._is(self.library.writes) or self._is(self.library.pays)
        return named or self.publishes or bool(self.verbs & _UNSAFE_VERBS)

    @cached_property
    def changes(self) -> bool:
        return self._is(self.library.changes)

    @cached_property
    def alters(self) -> bool:
        """Whether it changes what another service holds, also where doing so twice is harmless."""
        is_named = self.library.kind == "api" and self._is(table()["names"]["alters"])
        return self.writes or self.changes or is_named or (bool(self.verbs) and self.verbs <= {"put", "delete"})

    @cached_property
    def pays(self) -> bool:
        if self.library.kind not in ("http", "rpc") or not self.writes:
            return self._is(self.library.pays)
        named = re.search(_PAYMENT_PATH, self.url) or re.fullmatch(_PAYMENT_FUNCTION, self.scope.name)
        return bool(named) or self._is(self.library.pays)

    @property
    def may_be_local(self) -> bool:
        """An object that only looks like a client may be none. One that changes or fetches something seldom is."""
        return self.library.guessed and not (self.alters or self._is(_FETCHES))

    @property
    def is_slow(self) -> bool:
        """Whether it goes to another service, as against the project's own database, cache or broker."""
        return self.library.kind in ("http", "api", "rpc", "model", "mail")

    @cached_property
    def is_async(self) -> bool:
        if any(re.search(_ASYNC, route.path) for route in self.routes):
            return True
        above = parent(self.call)
        if isinstance(above, ast.withitem):
            above = parent(above)
        return isinstance(above, (ast.Await, ast.AsyncWith, ast.AsyncFor)) or last_name(above) == "wait_for"

    def _is(self, pattern: str) -> bool:
        paths = [route.path for route in self.routes] or [f".{last_name(self.call)}"]
        return not self.makes_client and any(re.search(rf"\.({pattern})$", path) for path in paths)


@dataclass(frozen=True)
class Reach:
    """A call in some region, and the outbound call to which it leads after `hops` of the project's functions."""

    site: ast.Call
    outbound: Outbound
    chain: Chain | None = None

    @property
    def hops(self) -> int:
        return self.chain.hops if self.chain else 0

    @property
    def calls(self) -> list[ast.Call]:
        """Each call on the way, from the site to the outbound one."""
        return [self.site, *(self.chain.calls() if self.chain else ())]


class Outbounds:
    def __init__(
        self, scopes: list[LexicalScope], reader: Reader, graph: CallGraph, versions: Versions, imported: set[str]
    ) -> None:
        self._reader = reader
        self._graph = graph
        self._versions = versions
        self._given_keys = packages_given_keys(scopes, reader)
        self._by_method: dict[str, list[Library]] = {}
        for library in (each for each in libraries() if not each.modules or imported.intersection(each.modules)):
            for method in library.methods:
                self._by_method.setdefault(method, []).append(library)
        candidates = dict.fromkeys((*reader.library_calls, *reader.calls_named(*self._by_method, *VERBS, *_ANY_VERB)))
        self.at = {call: found for call in candidates if (found := self.recognise(call))}
        tried = (call for scope in scopes if scope.tries for call in scope.calls if call not in self.at)
        self.at.update({call: found for call in tried if (found := self._implied(call))})
        self._handed = {call: found for call in reader.calls_named(*RUNNERS) if (found := self._handed_over(call))}
        self.at.update((outbound.call, outbound) for outbound in self._handed.values())
        wrapped = (parent(call) for call in reader.calls_named("sync_to_async"))
        self.at.update((each.call, each) for each in map(self._queued_from_thread, wrapped) if each)
        self.calls = [outbound for outbound in self.at.values() if not outbound.makes_client]
        # Each sort has its own summary, so that a function's many reads never hide its one payment.
        sorts: dict[tuple[bool, ...], list[tuple[ast.expr, Outbound]]] = {}
        for each in sorted(self.calls, key=lambda each: each.library.guessed):
            sort = (each.pays, each.writes and not each.publishes, each.publishes, each.alters, each.is_slow)
            sorts.setdefault(sort, []).append((each.call, each))
        self._summaries = [Summary(graph, sorts[key], _MOST_PER_FUNCTION) for key in sorted(sorts, reverse=True)]

    def reached(self, region: Region) -> list[Reach]:
        return [reach for call in find(region, ast.Call) for reach in self.through(call)]

    def through(self, call: ast.Call) -> list[Reach]:
        if outbound := self.at.get(call) or self._handed.get(call):
            return [] if outbound.makes_client else [Reach(call, outbound)]
        return [reach for function in self._graph.runs.get(call, ()) for reach in self.below(function, call)]

    def dispatched(self, region: Region, errors: Collection[str]) -> list[Reach]:
        """What an unknown object's method reaches, where a method of that name raises one of these caught errors."""
        found = []
        for call in find(region, ast.Call):
            target = receiver(call)
            if target is None or call in self._graph.runs or call in self.at or not self._reader.is_unknown(target):
                continue
            for method in (
                each for each in self._reader.methods.get(last_name(call), ())[:MOST_READ] if each.accepts(call)
            ):
                found += [reach for reach in self.below(method, call) if self._raises(reach, errors)]
        return found

    def _raises(self, reach: Reach, errors: Collection[str]) -> bool:
        """Only an error of the project's own is telling: a library's may come from any method that uses it."""
        bodies = (statement for call in reach.calls[1:MOST_READ] for statement in scope_of(call).node.body)
        raised = {name for each in find(bodies, ast.Raise) if each.exc for name in self._reader.class_names(each.exc)}
        return not raised.isdisjoint(errors)

    def below(self, function: LexicalScope, site: ast.Call) -> list[Reach]:
        """What a function reaches, when `site` calls it or hands it to a thread or a task."""
        found = [Reach(site, *pair) for summary in self._summaries for pair in summary.of(function).items()]
        return sorted(filter(self._is_for_this_caller, found), key=lambda reach: reach.hops)

    def _is_for_this_caller(self, reach: Reach) -> bool:
        """A helper that calls its parameter runs what this caller handed it, and not what others did."""
        calls = reach.calls
        if _is_for_another_method(reach):
            return False
        is_in_wrapper = False
        for caller, call, inner in zip(calls, calls[1:], [*calls[2:], None], strict=False):
            is_in_wrapper = is_in_wrapper or scope_of(call) in self._graph.wrapped_by
            parameter = only_binding_of(call.func) if isinstance(call.func, ast.Name) else None
            if parameter is None or parameter.kind != "parameter":
                continue
            if is_in_wrapper and inner is not None and scope_of(inner).decorators:
                return False  # The function under this use of the decorator is reached by its own name.
            given = self._reader.given(parameter, caller)
            if given is None or UNKNOWN in (values := self._reader.values(given)):
                continue
            if inner is None and set(reach.outbound.routes).isdisjoint(values):
                return False
            if inner is not None and scope_of(inner) not in self._reader.callbacks(given):
                return False
        return True

    def may_wait(self, function: LexicalScope) -> bool:
        """Whether it leads to a call to another service."""
        return function.is_function and any(
            each.is_slow for summary in self._summaries for each in summary.of(function)
        )

    def may_alter(self, function: LexicalScope) -> bool:
        """Whether it leads to a call that may change what another service holds."""
        reached = (outbound for summary in self._summaries for outbound in summary.of(function))
        return function.is_function and any(each.is_slow and (each.alters or "?" in each.verbs) for each in reached)

    def is_write(self, reach: Reach) -> bool:
        """A wrapper that takes the HTTP method as an argument writes only where it is asked to."""
        outbound = reach.outbound
        if (
            outbound.library.kind != "http"
            or reach.hops == 0
            or (len(outbound.verbs) == 1 and "?" not in outbound.verbs)
        ):
            return outbound.writes
        for call in reversed(reach.calls[:-1]):
            if asked := _methods_named_by(call):
                return bool(asked & _UNSAFE_VERBS)
        given = [*reach.site.args[:2], argument(reach.site, "method"), self._method_given(reach)]
        return any(text.lower() in _UNSAFE_VERBS for each in given for text in self._reader.strings(each))

    def _method_given(self, reach: Reach) -> ast.expr | None:
        """The HTTP method that the wrapper's caller passes or leaves at its default."""
        method = argument(reach.outbound.call, "method", 0)
        bindings = self._reader.bindings(method) if isinstance(method, ast.Name) else []
        if [each.kind for each in bindings] != ["parameter"]:
            return None
        given = self._reader.given(bindings[0], reach.calls[-2]) or bindings[0].value
        return given if isinstance(given, ast.Constant) else None

    def is_payment(self, reach: Reach) -> bool:
        """Also where a wrapper is handed the path of a payment, or is called by a function that is named for one."""
        if reach.outbound.pays or reach.outbound.library.kind != "http":
            return reach.outbound.pays
        paths = (self._reader.text(each) for call in reach.calls[-3:-1] for each in call.args[:2])
        asker = next((each for each in reversed(reach.calls[:-1]) if is_transport(last_name(each))), None)
        is_named = asker is not None and re.fullmatch(_PAYMENT_FUNCTION, scope_of(asker).name) is not None
        return self.is_write(reach) and (is_named or any("/" in p and re.search(_PAYMENT_PATH, p) for p in paths))

    def failure_escapes(self, reach: Reach) -> bool:
        """False if a function on the way down catches the call's every error, and raises none."""
        raised: list[list[str]] = []  # The project's own errors that the failure has become, each with its bases.
        for call in reversed(reach.calls[1:MOST_READ]):
            for attempt in (each for each in ancestors(call) if isinstance(each, ast.Try) and holds(each.body, call)):
                caught = {name for each in attempt.handlers for name in self._reader.type_names(each.type)}
                is_whole = any(name.endswith("Exception") or is_one_of("base_errors", name) for name in caught)
                if not is_whole and not (raised and all(map(caught.intersection, raised))):
                    continue
                raises = find(attempt.handlers, ast.Raise)
                if not raises and not any(last_name(each) == "retry" for each in walk(attempt.handlers)):
                    return False
                raised = [self._reader.class_names(each.exc) if each.exc else [] for each in raises]
        return True

    def _handed_over(self, call: ast.Call) -> Outbound | None:
        position = RUNNERS.get(last_name(call))
        if position is None or len(call.args) <= position or not self._reader.foreign(call.args[position]):
            return None
        return None if isinstance(call.args[position], ast.Call) else self.recognise(inner_call(call, position))

    def _queued_from_thread(self, call: ast.AST | None) -> Outbound | None:
        match call:
            case ast.Call(func=ast.Call(args=[ast.Attribute(attr="delay" | "apply_async" as method)])):
                library = next(iter(self._by_method.get(method, ())), None)
                return Outbound(call, library, (), dependency=library.name) if library else None
        return None

    def _unlisted(self, call: ast.Call) -> Outbound | None:
        """A method of what looks like an SDK's client. To pass over it would be to vouch for it."""
        for route in self._reader.foreign(call.func):
            library = unlisted_library(route.path.partition(".")[0])
            if library is None or route.subclass or call in self._reader.targets:
                continue
            if re.fullmatch(_MAILS, route.path):
                return Outbound(call, IMPLIED["mail"], (route,), dependency=library.name)
            if is_client_method(route) or (library.name in self._given_keys and is_resource_method(route)):
                return Outbound(call, library, (route,), clients=route.calls, dependency=library.name)
        return None

    def _implied(self, call: ast.Call) -> Outbound | None:
        """A write that cannot be followed, known by its name and by the error that is caught around it."""
        name = last_name(call)
        if call in self._graph.runs or (not is_one_of("writes", name) and not re.fullmatch(_SENDS, name)):
            return None
        attempt = enclosing(call, ast.Try)
        if attempt is None or not holds(attempt.body, call) or receiver(call) is None:
            return None
        errors = [error for each in attempt.handlers for error in self._reader.type_names(each.type)]
        is_broad = "Exception" in errors or "BaseException" in errors
        for route in (each for each in self._reader.foreign(call.func) if not each.subclass):
            module = route.path.partition(".")[0]
            is_for_sending = is_broad and is_sender(scope_of(call).name) and scope_of(call).name != "post"
            is_remote = is_for_sending or any(is_remote_error_of(module, each) for each in errors)
            if is_remote and module.isidentifier() and (sdk := unlisted_library(module)):
                return Outbound(call, sdk, (route,), dependency=sdk.name)
        if not re.fullmatch(_SENDS, name) or not self._reader.is_unknown(call.func):
            return None
        place = f"{scope_of(call).source.path.parent.name} {scope_of(call).source.path.stem} {scope_of(call).name}"
        is_mail = is_broad and "mail" in place and re.fullmatch(_MESSAGES, last_name(receiver(call)))
        kinds = [raiser.kind for raiser in map(raiser_of, errors) if raiser]
        kinds += ["mail"] if is_mail or re.search(r"_(e?mail|sms)s?$", name) else []
        library = next((IMPLIED[kind] for kind in kinds if kind in IMPLIED), None)
        return Outbound(call, library, (), dependency=library.name) if library else None

    def _injected(self, call: ast.Call) -> Outbound | None:
        """A request through a client that cannot be traced, known by its arguments or by the use of its answer."""
        target = receiver(call)
        if target is None or last_name(call) not in (*VERBS, *_ANY_VERB) or call in self._graph.runs:
            return None
        if not re.search(r"(?i)(session|client|http|requests)$", last_name(target)):
            return None
        if any(value.path.partition(".")[0] in (*import_names(), "django") for value in self._reader.foreign(target)):
            return None
        verbs, url = self._request(call)
        is_read_as_response = scope_of(call).mentions("^(raise_for_status|status_code)$")
        has_options = any(each.arg in ("headers", "json", "data", "params", "timeout") for each in call.keywords)
        if not re.match(r"(?i)https?://|\{(\w*(url|endpoint)|(\w+_)?uri)\}", url) and not (
            has_options and is_read_as_response
        ):
            return None
        return Outbound(call, INJECTED_HTTP, (), False, (), self._http_name(call, [url]), verbs, url)

    def _http_name(self, call: ast.Call, urls: list[str]) -> str:
        path = scope_of(call).source.path
        return next(filter(None, map(host_of, urls)), f"HTTP from {path.parent.name}/{path.name}")

    def recognise(self, call: ast.Call) -> Outbound | None:
        matches = [(route, match) for route in self._reader.foreign(call.func) if (match := library_of(route.path))]
        if not matches:
            if named := next(
                (lib for lib in self._by_method.get(last_name(call), ()) if self._may_be(call, lib)), None
            ):
                return Outbound(call, named, (), dependency=named.name)
            return self._unlisted(call) or self._injected(call)
        library, makes_client = matches[0][1]
        routes = tuple(route for route, match in matches if match[0] is library)
        made = (each for route in routes for each in route.calls if self._makes_client(each, route))
        clients = (call,) if makes_client else tuple(dict.fromkeys(made))
        if library.local and any(self._is_local(client, library.local) for client in clients):
            return None
        if library.kind == "socket" and not makes_client and self._only_tests_own_port(call):
            return None
        if library.package:
            library = library.at(self._versions.oldest(library.package, scope_of(call).source.path))
        verbs, url = self._request(call) if library.kind == "http" and not makes_client else (frozenset[str](), "")
        name = self._dependency(call, library, routes[0], clients, url)
        given = (value for client in clients for value in self._reader.foreign(argument(client, "http_client")))
        carrier = next((value.calls[0] for value in given if value.path.startswith("seawall.") and value.calls), None)
        clients += (carrier,) if carrier else ()
        return Outbound(call, library, routes, makes_client, clients, name, verbs, url, carrier)

    def _only_tests_own_port(self, connect: ast.Call) -> bool:
        """The system says at once whether a port of its own is open."""
        scope = scope_of(connect)
        is_used = scope.mentions("^(recv|send|makefile|wrap_socket)") or isinstance(
            parent(connect), (ast.Return, ast.Assign)
        )
        is_test = last_name(connect) == "connect_ex" or (bool(enclosing(connect, ast.Try)) and not is_used)
        return is_test and re.search(_LOOPBACK, self._reader.behind(connect.args, 1)) is not None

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
            is_actor = any(isinstance(value, LexicalScope) and value.decorated("actor") for value in values)
            return is_actor or (UNKNOWN in values and bool(re.search(library.receivers, dotted(target).lower())))
        local = ("seawall", "multiprocessing", "billiard", "gevent", "pyautogui", "pygame")
        if any(isinstance(value, Foreign) and value.path.startswith(local) for value in values):
            return False
        return UNKNOWN in values or not all(isinstance(value, Instance) for value in values)

    def _request(self, call: ast.Call) -> tuple[frozenset[str], str]:
        name = (
            last_name(call)
            if last_name(call) in (*VERBS, *_ANY_VERB)
            else self._reader.path(call.func).rpartition(".")[2]
        )
        if name in VERBS:
            return frozenset([name]), self._reader.text(argument(call, "url", 0))
        if name in (*_ANY_VERB, "stream"):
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
            return self._http_name(call, [url, *bases])
        if library.kind == "rpc" and (stub := re.search(r"(\w+)Stub", route.path)):
            return f"gRPC {stub[1]}"
        if library.name == "boto3" and (services := self._reader.strings(first)):
            return f"AWS {services[0]}"
        return library.name


def _methods_named_by(call: ast.Call) -> set[str]:
    """The HTTP methods for which this call asks a wrapper."""
    given = [*call.args[:2], argument(call, "method")]
    literals = {str(each.value).lower() for each in given if isinstance(each, ast.Constant)}
    named = {last_name(each).lower() for each in given if isinstance(each, ast.Attribute)}
    return {*literals, *named, last_name(call).strip("_")}.intersection(VERBS)


def _is_for_another_method(reach: Reach) -> bool:
    """Whether a wrapper has a branch for each HTTP method, and this request is on one that was not asked for."""
    request, verbs = reach.outbound.call, reach.outbound.verbs
    branch = enclosing(request, ast.If) if len(verbs) == 1 else None
    if branch is None or not holds(branch.body, request) or verbs.isdisjoint(words(branch.test).split()):
        return False
    asked = next(filter(None, map(_methods_named_by, reversed(reach.calls[:-1]))), verbs)
    return verbs.isdisjoint(asked)


def host_of(url: str) -> str:
    """The host without its credentials, or the name of the setting that holds the address."""
    if host := re.match(r"\w+://(?:[^/]*@)?([\w.-]+(?::\d+)?)(?:[/?{]|$)", url):
        return host[1]
    setting = re.match(r"(?:\w+://)?\{([A-Z][A-Z\d_]+)\}", url)
    return setting[1] if setting and not re.fullmatch("(API_|BASE_)*(URL|URI|HOST|ENDPOINT)", setting[1]) else ""

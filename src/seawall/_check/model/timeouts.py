"""How long each outbound call may wait, and at which line that is decided."""

import ast
import math
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Literal

from seawall._check.model.guards import Guards
from seawall._check.model.outbound import Outbound
from seawall._check.model.reader import Options, Reader
from seawall._check.model.scopes import Binding, LexicalScope, binding_of, scope_of
from seawall._check.model.syntax import argument, dotted, is_constant, last_name, mentions, parent, receiver
from seawall._check.model.values import Foreign, Instance

_MOST_WRAPPERS = 5
_MOST_CALLERS = 200


@dataclass(frozen=True)
class Wait:
    at: ast.Call
    how: Literal["set", "default", "off", "hidden"]
    seconds: float | None = None
    """None where the number cannot be read."""
    note: str = ""
    """Why it is hidden or off, as the end of a sentence."""


class Timeouts:
    def __init__(
        self,
        scopes: list[LexicalScope],
        reader: Reader,
        guards: Guards,
        uses: dict[ast.Call, list[Outbound]],
        anywhere: Callable[[str], bool],
    ) -> None:
        self._uses = uses
        self._reader = reader
        self._guards = guards
        self._anywhere = anywhere
        self._setters: dict[ast.Call, list[ast.Call]] = defaultdict(list)
        self._fitted: set[ast.Call | None] = set()
        self._retimed: dict[ast.Call | None, ast.expr | None] = {}
        for call in reader.calls_named("mount", "setopt", "settimeout", "setblocking"):
            self._note_setter(call)
        for scope in scopes:
            for store in scope.stores:
                if last_name(store) in ("request", "send", "get", "post") and self._reader.path(store.value):
                    self._fitted.update(self._made(store.value) if "timeout" in self._behind(store) else [])
                elif self._sets_timeout(store):
                    self._retimed.update(dict.fromkeys(self._made(store.value), binding_of(store).value))

    def _sets_timeout(self, store: ast.Attribute | ast.Subscript) -> bool:
        """Whether it gives one to a client of httpx's or a pool of Redis's that is already made."""
        if last_name(store.value) == "connection_kwargs":
            return mentions(store, "^socket_timeout$")
        return last_name(store) == "timeout" and self._reader.path(store.value).startswith("httpx")

    def _behind(self, node: ast.AST) -> str:
        return self._reader.behind(parent(node) or node, 1)

    def _made(self, client: ast.expr | None) -> list[ast.Call | None]:
        return [value.calls[0] if value.calls else None for value in self._reader.foreign(client)]

    def _note_setter(self, call: ast.Call) -> None:
        if last_name(call) != "mount":
            for client in filter(None, self._made(receiver(call))):
                self._setters[client].append(call)
        elif adapter := argument(call, "adapter", 1):
            classes = [value.of for value in self._reader.values(adapter) if isinstance(value, Instance)]
            others = [value for value in self._reader.foreign(adapter) if not value.path.startswith("requests.")]
            if any(map(self._mentions_timeout, classes)) or (others and "timeout" in self._behind(adapter)):
                self._fitted.update(self._made(receiver(call)))

    def _mentions_timeout(self, cls: LexicalScope) -> bool:
        classes = [each for each in self._reader.lineage(cls) if isinstance(each, LexicalScope)]
        nodes = (node for each in classes for node in ast.walk(each.node))
        return any("timeout" in (getattr(n, "arg", None), getattr(n, "value", None), last_name(n)) for n in nodes)

    def of(self, outbound: Outbound) -> list[Wait]:
        call, library = outbound.call, outbound.library
        if outbound.makes_client and (library.set_on != "client" or library.protected):
            return []
        if guarded := self._guarded(outbound):
            return [guarded]
        waits = list(self._own(outbound))
        if all(wait.how == "set" for wait in waits):
            return waits
        if limited := self._limited(outbound):
            return [limited]
        if outbound.makes_client and (uses := self._uses.get(call)):
            around = [self._guarded(use) or self._limited(use) for use in uses if use.is_async]
            if len(around) == len(uses) and all(around):
                return [replace(next(filter(None, around)), at=call)]
        if library.bounded_by and self._anywhere(library.bounded_by):
            return [Wait(call, "set")]
        unseen = library.configured_by and not self._anywhere(library.configured_by)
        if unseen or (library.maybe_bounded_by and self._anywhere(library.maybe_bounded_by)):
            note = "it may be set in configuration elsewhere"
            return [wait if wait.how == "set" else Wait(wait.at, "hidden", note=note) for wait in waits]
        return waits

    def _guarded(self, outbound: Outbound) -> Wait | None:
        """Seawall's timeout, unless the call blocks in place, where nothing can interrupt it."""
        guard = self._guards.dependency(outbound)
        if guard is None:
            return None
        thread = argument(guard.use, "thread")
        if self._reader.is_only(thread, False) or (guard.wraps_function and not thread and not outbound.is_async):
            return None
        return Wait(outbound.call, "set", self._reader.number(guard.setting("timeout")))

    def _limited(self, outbound: Outbound) -> Wait | None:
        limit = self._guards.limit(outbound.call)
        if limit and limit.interrupts and outbound.is_async:
            return Wait(outbound.call, "set", limit.seconds)
        return None

    def _own(self, outbound: Outbound) -> Iterator[Wait]:
        call, library = outbound.call, outbound.library
        default = Wait(call, "default", library.default_timeout)
        if library.set_on == "unknown":
            given = next(
                filter(None, (self._reader.option(each, "timeout") for each in (call, *outbound.clients))), None
            )
            note = "its limit comes from the library's own settings"
            yield Wait(call, "set", self._seconds(given)) if given else Wait(call, "hidden", note=note)
        elif library.set_on == "settings":
            yield from self._of_connection(outbound) or [default]
        elif library.set_on == "setter":
            yield from self._set_by_method(outbound) or [default]
        elif library.set_on == "client" and call in self._retimed:
            yield from self._on_client(call, outbound)
        elif library.set_on != "client" or outbound.makes_client:
            yield from self._at(call, outbound, 0) or self._inherited(outbound) or [default]

    def _of_connection(self, outbound: Outbound) -> list[Wait]:
        """Django's mail may be handed a connection that has settings of its own."""
        calls = [outbound.call, *(call for route in outbound.routes for call in route.calls)]
        given = [each for call in calls if (each := argument(call, "connection"))]
        made = [call for each in given for value in self._reader.foreign(each) for call in value.calls]
        for options in (self._reader.options(call, ["timeout"]) for call in (*calls, *made)):
            if options.given:
                return self._given(outbound.call, options.given[0][1], outbound, 0)
        return [Wait(outbound.call, "hidden", note="its connection is made elsewhere")] if given and not made else []

    def _options(self, call: ast.Call, outbound: Outbound) -> Options:
        library = outbound.library
        options = self._reader.options(call, library.timeout_options, library.holders)
        position = library.timeout_position
        if call is outbound.call and position is not None and (given := argument(call, "timeout", position)):
            options.given.append(("timeout", given))
        if library.kind in ("database", "cache", "broker"):  # Their options may also ride in the address.
            names = "|".join(library.timeout_options)
            options.given = [(k, v) for k, v in options.given if k != "options" or "timeout" in self._reader.behind(v)]
            addresses = [*call.args[:1], *filter(None, [argument(call, "url"), argument(call, "dsn")])]
            if re.search(f"(?i)({names})=", self._reader.behind(addresses, 1)):
                options.given.append(("timeout", addresses[0]))
        return options

    def _at(self, call: ast.Call, outbound: Outbound, wrappers: int) -> list[Wait]:
        """What this call's own arguments say; nothing if they are silent."""
        options = self._options(call, outbound)
        if options.given:
            name, value = next((p for p in options.given if not self._reader.is_only(p[1], None)), options.given[0])
            return self._given(call, value, outbound, wrappers, _unit(name))
        if options.hidden:
            return [Wait(call, "hidden", note="its options come from elsewhere")]
        return self._forwarded(call, outbound, wrappers) if options.forwarded else []

    def _given(self, call: ast.Call, value: ast.expr, outbound: Outbound, wrappers: int, unit: float = 1) -> list[Wait]:
        bindings = self._reader.bindings(value) if isinstance(value, ast.Name) else []
        if [binding.kind for binding in bindings] == ["parameter"] and self._reader.is_only(bindings[0].value, None):
            return self._optional(call, bindings[0], outbound, wrappers)
        seconds = self._limit(value)
        if seconds is None and self._may_be_none(value):
            return [Wait(call, "hidden", note="it may be None")]
        if seconds == math.inf:
            return [Wait(call, "off", seconds, "it is switched off")]
        return [Wait(call, "set", seconds and seconds * unit)]

    def _may_be_none(self, value: ast.expr) -> bool:
        if isinstance(value, ast.Call) and last_name(value) in ("get", "pop", "getenv") and value.args:
            default = argument(value, "default", 1)
            return self._reader.is_only(default, None) if default else last_name(value) != "pop" and not value.keywords
        if isinstance(value, ast.Name) and len(self._reader.bindings(value)) > 1:
            return False  # As after `if timeout is None: timeout = 5`.
        return any(is_constant(each, None) for each in self._reader.values(value))

    def _optional(self, call: ast.Call, parameter: Binding, outbound: Outbound, wrappers: int) -> list[Wait]:
        """A wrapper whose timeout is None unless a caller gives one: the fault is each caller's."""
        function = self._reader.function_of(parameter)
        callers = [each for each in self._reader.callers.get(function, []) if scope_of(each) is not function]
        if not callers or wrappers > _MOST_WRAPPERS:
            return [Wait(call, "hidden", note=f"`{parameter.name}` is None unless a caller gives it")]
        waits = []
        for caller in callers:
            options = self._reader.options(caller, [parameter.name])
            if given := self._reader.given(parameter, caller) or self._reader.option(caller, parameter.name):
                waits += self._given(caller, given, outbound, wrappers + 1)
            elif options.hidden or options.forwarded or any(isinstance(each, ast.Starred) for each in caller.args):
                waits.append(Wait(caller, "hidden", note="its options come from elsewhere"))
            else:
                waits.append(Wait(caller, "off", math.inf, f"`{function.name}` leaves `{parameter.name}` at None"))
        return list(dict.fromkeys(waits))

    def _forwarded(self, call: ast.Call, outbound: Outbound, wrappers: int) -> list[Wait]:
        """A wrapper that passes `**kwargs` on. If no caller gives a timeout, the wrapper is the place to add one."""
        function = scope_of(call)
        if outbound.library.set_on == "either" and any(wait.how == "set" for wait in self._inherited(outbound)):
            return []
        callers = [each for each in self._reader.callers.get(function, []) if scope_of(each) is not function]
        if not callers or wrappers > _MOST_WRAPPERS or len(callers) > _MOST_CALLERS:
            return [] if self._inherited(outbound) else [Wait(call, "hidden", note="its options come from its callers")]
        found = {caller: self._at(caller, outbound, wrappers + 1) for caller in callers}
        if self._inherited(outbound) or not any(wait.how == "set" for waits in found.values() for wait in waits):
            return [] if not all(found.values()) else [Wait(call, "hidden", note="its options come from its callers")]
        seconds = outbound.library.default_timeout
        return [wait for at, waits in found.items() for wait in waits or [Wait(at, "default", seconds)]]

    def _inherited(self, outbound: Outbound) -> list[Wait]:
        """What the call gets from its client. Where it may be one of several, the best counts."""
        waits = [wait for route in outbound.routes for wait in self._from_route(route, outbound)]
        order = ("set", "hidden", "off", "default")
        best = sorted(waits, key=lambda wait: order.index(wait.how))[:1]
        return [Wait(outbound.call, wait.how, wait.seconds, wait.note) for wait in best]

    def _from_route(self, route: Foreign, outbound: Outbound) -> Iterator[Wait]:
        call, on_client = outbound.call, outbound.library.set_on == "either"
        if (route.subclass and self._mentions_timeout(route.subclass)) or self._fitted.intersection(route.calls):
            yield Wait(call, "set")
        for made in route.calls:
            if on_client or last_name(made) == "partial":
                yield from self._on_client(made, outbound)
        unseen = "()" in route.path and not outbound.clients and not any(each.calls for each in outbound.routes)
        if unseen and (on_client or self._fitted):
            yield Wait(call, "hidden", note="its client is made elsewhere")

    def _on_client(self, made: ast.Call, outbound: Outbound) -> Iterator[Wait]:
        options = self._options(made, outbound)
        later = self._retimed.get(made)
        for name, value in [("timeout", later)] if later else options.given:
            if (seconds := self._limit(value)) == math.inf:
                yield Wait(made, "off", seconds, "it is switched off on its client")
            else:
                yield Wait(made, "set", seconds and seconds * _unit(name))
        if options.hidden or options.forwarded:
            yield Wait(made, "hidden", note="its client's options come from elsewhere")

    def _set_by_method(self, outbound: Outbound) -> list[Wait]:
        if not outbound.clients:
            return [Wait(outbound.call, "hidden", note="its client is made elsewhere")]
        for setter in (setter for client in outbound.clients for setter in self._setters.get(client, [])):
            name = dotted(setter.args[0]).rpartition(".")[2] if len(setter.args) == 2 else last_name(setter)
            if name in outbound.library.timeout_options and setter.args:
                waits = self._given(outbound.call, setter.args[-1], outbound, 0, _unit(name))
                if any(wait.how != "off" or wait.at is not outbound.call for wait in waits):
                    return waits
        return []

    def _limit(self, value: ast.expr) -> float | None:
        return math.inf if self._reader.is_only(value, None) else self._seconds(value)

    def _seconds(self, value: ast.expr) -> float | None:
        """A number, a `(connect, read)` pair, or a library's timeout object."""
        match self._reader.values(value):
            case [ast.Tuple(elts=[_, value])] if self._reader.is_only(value, None):
                return math.inf
            case [ast.Tuple(elts=[_, read])]:
                value = read
            case [Foreign(path=path, calls=[made])] if path.endswith("Timeout()"):
                parts = [argument(made, "total", 0), *(argument(made, n) for n in ("timeout", "read", "sock_read"))]
                if path.startswith("httpx") and (reading := argument(made, "read")):
                    parts = [reading]  # It replaces the general figure; in other libraries both hold.
                given = [part for part in parts if part and not self._reader.is_only(part, None)]
                if not given:
                    return None if any(keyword.arg is None for keyword in made.keywords) else math.inf
                value = given[0]
        return self._reader.number(value)


def _unit(option: str) -> float:
    """How many seconds one unit of this option is."""
    return 0.001 if option.lower().endswith("ms") else 1

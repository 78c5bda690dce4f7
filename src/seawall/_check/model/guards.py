"""What stands around a call: a Seawall dependency, another library's breaker, or an outer time limit."""

import ast
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from seawall._check.model.libraries import is_one_of
from seawall._check.model.outbound import Outbound
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import ancestors, argument, find, is_constant, last_name, parent, receiver

_MOST_HOPS = 3


@dataclass(frozen=True)
class Guard:
    """A Seawall dependency around a call."""

    made: ast.Call | None
    """The `Dependency(...)`, if it can be seen."""
    use: ast.Call
    """The `protect(...)`, `call(...)` or client that applies it."""
    name: str

    def has(self, part: str) -> bool:
        return not (self.made and is_constant(argument(self.made, part), None))

    @property
    def has_fallback(self) -> bool:
        given = argument(self.use, "fallback")
        return given is not None and not is_constant(given, None)

    @property
    def wraps_function(self) -> bool:
        """As against a client, an engine or a channel, which enforces the timeout itself."""
        return last_name(self.use) in ("protect", "call", "acall") and argument(self.use, "idempotent") is not None

    def setting(self, name: str) -> ast.expr | None:
        return argument(self.made, name) if self.made else None


@dataclass(frozen=True)
class Limit:
    at: ast.AST
    seconds: float | None
    interrupts: bool
    """False for a limit that is only published, or that cannot stop a blocking call."""


class Guards:
    def __init__(self, scopes: list[LexicalScope], reader: Reader) -> None:
        self._reader = reader
        self.protected: dict[Guard, list[ast.AST]] = {}
        self.engines: dict[ast.Call, Guard] = {}
        self._around: dict[ast.AST, Guard] = {}
        self._broken: set[ast.AST] = set()
        self._limits: dict[ast.AST, list[Limit]] = defaultdict(list)
        for scope in scopes:
            for decorator in scope.decorators:
                self._note_decorator(decorator, scope)
        for call in reader.library_calls:
            self._note_call(call)

    def _note_decorator(self, decorator: ast.expr, function: LexicalScope) -> None:
        if is_one_of("breakers", self._reader.path(decorator)):
            self._broken.add(function.node)
        for value in self._reader.foreign(decorator):
            if value.path.startswith("seawall.") and value.path.endswith("Dependency().protect()"):
                self._protect(self._guard(receiver(value.calls[-1]), value.calls[-1]), [function.node])
        if isinstance(decorator, ast.Call) and last_name(decorator) in ("task", "shared_task"):
            limit = argument(decorator, "soft_time_limit") or argument(decorator, "time_limit")
            if limit and (seconds := self._reader.number(limit)):
                self._limits[function.node].append(Limit(decorator, seconds, interrupts=False))

    def _note_call(self, call: ast.Call) -> None:
        path = self._reader.path(call.func)
        if "." not in path:
            return
        if path.startswith("seawall.") and path.endswith(("Dependency().call", "Dependency().acall")):
            self._protect(self._guard(receiver(call), call), self._covered(call))
        elif path.startswith("seawall.") and path.endswith("Dependency().protect()"):
            use = self._reader.foreign(call.func)[0].calls[-1]
            self._protect(self._guard(receiver(use), use), self._covered(call))
        elif path == "seawall.sqlalchemy.protect":
            for engine in self._reader.foreign(argument(call, "engine", 0)):
                self.engines.update(dict.fromkeys(engine.calls, self._guard(argument(call, "dependency", 1), call)))
        elif path == "seawall.deadline" or is_one_of("timers", path):
            given = argument(call, "timeout", 1) if last_name(call) == "wait_for" else argument(call, "delay", 0)
            if not self._reader.is_only(given, None):
                limit = Limit(call, self._reader.number(given), interrupts=path != "seawall.deadline")
                self._limits[self._block(call) or call].append(limit)
        elif is_one_of("breakers", path):
            self._broken.update([block] if (block := self._block(call)) else self._covered(call))

    def _block(self, call: ast.Call) -> ast.AST | None:
        item = parent(call)
        return parent(item) if isinstance(item, ast.withitem) else None

    def _covered(self, call: ast.Call) -> list[ast.AST]:
        if not call.args:
            return []
        return [call.args[0], *(function.node for function in self._reader.functions(call.args[0]))]

    def _protect(self, guard: Guard, nodes: list[ast.AST]) -> None:
        self.protected.setdefault(guard, []).extend(nodes)
        self._around.update(dict.fromkeys(nodes, guard))

    def _guard(self, dependency: ast.expr | None, use: ast.Call) -> Guard:
        made = next((value.calls[0] for value in self._reader.foreign(dependency) if value.calls), None)
        names = self._reader.strings(argument(made, "name", 0)) if made else []
        return Guard(made, use, " or ".join(names) or last_name(dependency) or "Seawall dependency")

    def _paths(self, call: ast.AST, hops: int = 0) -> Iterator[list[ast.AST]]:
        """For each chain of callers, everything that stands around the call."""
        function = scope_of(call)
        here = [*ancestors(call), function.node]
        callers = self._reader.callers.get(function, [])
        if hops == _MOST_HOPS or not 0 < len(callers) <= 4:
            yield here
            return
        for caller in callers:
            yield from ([*here, *above] for above in self._paths(caller, hops + 1))

    def dependency(self, outbound: Outbound) -> Guard | None:
        """The Seawall dependency through which every path to this call goes."""
        if outbound.carrier:
            return self._guard(argument(outbound.carrier, "dependency", 0), outbound.carrier)
        if outbound.library.protected:
            client = next(iter(outbound.clients), outbound.call)
            return self._guard(argument(client, "dependency", 0) if outbound.clients else None, client)
        for client in outbound.clients:
            if client in self.engines:
                return self.engines[client]
        if outbound.library.name == "SQLAlchemy" and not outbound.clients and self.engines:
            return next(iter(self.engines.values()))
        if outbound.library.kind == "rpc" and (guard := self._channel(outbound)):
            return guard
        return self.around(outbound.call)

    def around(self, call: ast.Call) -> Guard | None:
        """The `protect` or `call` that every path to this call passes."""
        if not self._around:
            return None
        guards = [next(filter(None, map(self._around.get, path)), None) for path in self._paths(call)]
        return guards[0] if all(guards) else None

    def _channel(self, outbound: Outbound) -> Guard | None:
        made = [
            call
            for client in outbound.clients
            for v in self._reader.foreign(argument(client, "channel", 0))
            for call in v.calls
        ]
        parts = [
            *made,
            *(c for call in made for n in find(call, ast.Name) for v in self._reader.foreign(n) for c in v.calls),
        ]
        for call in find(parts, ast.Call):
            if self._reader.path(call.func).startswith("seawall.grpc."):
                given = [*call.args, *(keyword.value for keyword in call.keywords)]
                return self._guard(next((g for g in given if "Dependency" in self._reader.path(g)), None), call)
        return None

    def has_breaker(self, outbound: Outbound) -> bool:
        return bool(self._broken) and all(self._broken.intersection(path) for path in self._paths(outbound.call))

    def limit(self, call: ast.Call) -> Limit | None:
        """The time limit nearest around this call, if every path to it has one."""
        if not self._limits:
            return None
        nearest = [next((self._limits[n][0] for n in path if n in self._limits), None) for path in self._paths(call)]
        return max(filter(None, nearest), key=lambda limit: limit.seconds or 1e18) if all(nearest) else None

"""Where work comes in: HTTP routes, gRPC methods, background tasks and message consumers."""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass

from seawall._check.model.calls import bases_of
from seawall._check.model.intent import is_periodic
from seawall._check.model.libraries import VERBS
from seawall._check.model.outbound import Outbounds
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of, spelled_out
from seawall._check.model.syntax import LOOPS, argument, enclosing, last_name, mentions, parent, receiver
from seawall._check.model.task_retries import task_option
from seawall._check.model.values import Instance

_VIEW_DECORATORS = (*VERBS, "route", "api_route", "websocket", "view_config", "api_view", "action", "expose")
_VIEW_METHODS = r"(get|post|put|patch|delete|form|perform|clean|validate|before|after|on)(_\w+)?|save|create|update"
_STORED_MESSAGES = r"outbox|unpublished|unsent"
_RELAY = rf"{_STORED_MESSAGES}|(?<![a-z])relay(?![a-z])"
_SUBSCRIBERS = ("subscriber", "agent")
_ROUTING = ("path", "re_path", "url", "add_get", "add_route", "add_api_route", "add_url_rule", "Route", "add_resource")
_CONSUMER_OBJECT = r"(aio)?kafka\.\w*Consumer\(\)|aio_pika\..*iterator\(\)|.*\.pubsub\(\)\.listen\(\)"


@dataclass(frozen=True)
class RouteEntry:
    path: str
    handler: LexicalScope
    at: ast.AST


@dataclass(frozen=True)
class ConsumerEntry:
    at: ast.AST
    body: list[ast.stmt]
    broker: str
    subscription: ast.Call | None = None
    redelivers: bool = True
    has_inbox: bool = False
    """Seawall makes what it does in its transaction happen once."""

    @property
    def scope(self) -> LexicalScope:
        return scope_of(self.body[0])


def routes(scopes: list[LexicalScope], reader: Reader) -> Iterator[RouteEntry]:
    for scope in scopes:
        for decorator in scope.decorators:
            if isinstance(decorator, ast.Call) and last_name(decorator) in (*VERBS, "route", "api_route"):
                paths = reader.strings(argument(decorator, "path", 0))
                prefix = _prefix(decorator, reader)
                yield from (RouteEntry(prefix + path, scope, decorator) for path in paths if path.startswith("/"))
    tables = (call for call in reader.calls_named("get", "post") if reader.path(call.func).startswith("aiohttp.web."))
    for call in (*reader.calls_named(*_ROUTING), *tables):
        given = [*call.args[:3], *(k.value for k in call.keywords if k.arg in ("view_func", "endpoint", "view"))]
        paths = [text for each in given for text in reader.strings(each) if text.lower() not in VERBS]
        for handler in (handler for each in given for handler in _handlers(each, reader) if paths):
            yield RouteEntry("/" + paths[0].strip("^$/?"), handler, handler.node)


def handles_requests(function: LexicalScope, reader: Reader) -> bool:
    """Whether it has the form of a view, a resolver or a middleware, wherever it is registered."""
    if not function.is_function:
        return False
    first = function.positional[:2]
    if first[:1] == ["request"] or "info" in first or function.decorated(*_VIEW_DECORATORS):
        return True
    if not function.owner or not re.fullmatch(_VIEW_METHODS, function.name):
        return is_grpc_method(function)
    names = (each.name if isinstance(each, LexicalScope) else each.path for each in reader.lineage(function.owner))
    return any(
        re.search(r"(View|ViewSet|Resource\w*|RequestHandler|Endpoint|Form|Serializer)$", each) for each in names
    )


def _prefix(decorator: ast.Call, reader: Reader) -> str:
    routers = [value.calls[0] for value in reader.foreign(receiver(decorator)) if value.calls]
    return next((reader.text(argument(each, "prefix") or argument(each, "url_prefix")) for each in routers), "")


def _handlers(view: ast.expr, reader: Reader) -> Iterator[LexicalScope]:
    if isinstance(view, ast.Call) and isinstance(view.func, ast.Attribute) and view.func.attr == "as_view":
        view = view.func.value
    for value in reader.values(view):
        members = (
            reader.member(Instance(value), "get") if isinstance(value, LexicalScope) and value.is_class else [value]
        )
        yield from (member for member in members if isinstance(member, LexicalScope) and member.is_function)


def is_task(scope: LexicalScope) -> bool:
    return scope.is_function and any(map(makes_task, scope.decorators))


def is_one_off_task(scope: LexicalScope) -> bool:
    """A task that is told what to work on. One that needs no arguments finds its own work again next time."""
    required = (name for name in scope.positional if scope.bindings[name][0].value is None)
    given = [name for name in required if name not in ("self", "task", "request")]
    return is_task(scope) and bool(given) and not scope.decorated("periodic_task") and not is_periodic(scope.name)


def queued_by(publish: ast.Call, reader: Reader) -> list[LexicalScope]:
    """The tasks that a call such as `send_receipt.delay(...)` queues."""
    return [each for each in reader.functions(receiver(publish)) if is_task(each)]


def is_task_method(scope: LexicalScope, reader: Reader) -> bool:
    """Whether it is the body of a Celery task that is written as a class."""
    if scope.owner is None or not re.match(r"run($|_)|execute$", scope.name):
        return False
    return any(base.startswith("celery.") for base in bases_of(scope.owner, reader))


def makes_task(decorator: ast.expr) -> bool:
    names = (last_name(decorator), last_name(spelled_out(decorator)))
    return any(name in ("task", "actor", "job") or name.endswith(("_task", "task_handler")) for name in names)


def is_relay(scope: LexicalScope) -> bool:
    """Whether it sends stored messages, and so will come back to one that fails."""
    names = f"{scope.source.path.stem} {scope.qualified_name}".lower()
    return re.search(_RELAY, names) is not None or scope.mentions(_STORED_MESSAGES)


def saga_steps(reader: Reader) -> Iterator[tuple[ast.Call, ast.Call]]:
    """Each call that adds a step to a saga of Seawall's, after the call that made the saga."""
    for call in reader.calls_named("step"):
        for saga in reader.foreign(receiver(call)):
            if saga.path.startswith("seawall.") and saga.calls:
                yield saga.calls[0], call


def is_grpc_method(scope: LexicalScope) -> bool:
    owner = scope.owner.node if scope.owner else None
    bases = owner.bases if isinstance(owner, ast.ClassDef) else []
    return len(scope.positional) == 2 and scope.name[:1].isupper() and mentions(bases, "servicer$")


def consumers(
    scopes: list[LexicalScope], reader: Reader, outbounds: Outbounds, late_acks: bool
) -> Iterator[ConsumerEntry]:
    for scope in scopes:
        for decorator in scope.decorators if scope.is_function else []:
            path, name = reader.path(decorator), last_name(decorator)
            call = decorator if isinstance(decorator, ast.Call) else None
            if name == "handler" and path.startswith("seawall."):
                yield ConsumerEntry(decorator, scope.node.body, "Seawall", has_inbox=True)
            elif name in _SUBSCRIBERS and path.startswith(("faststream", "faust")):
                yield ConsumerEntry(decorator, scope.node.body, path.partition(".")[0], call)
            elif makes_task(decorator):
                late = task_option(decorator, "acks_late", reader)
                once = reader.is_only(task_option(decorator, "once", reader), True)
                again = name == "actor" or (reader.is_only(late, True) if late else late_acks)
                yield ConsumerEntry(decorator, scope.node.body, "task queue", call, again or once, has_inbox=once)
        for loop in scope.loops:
            if not isinstance(loop, ast.While) and re.fullmatch(_CONSUMER_OBJECT, path := reader.path(loop.iter)):
                yield ConsumerEntry(loop, loop.body, path.partition(".")[0], redelivers="pubsub" not in path)
    for call in reader.calls_named("Consumer"):
        given = argument(call, "callbacks") or argument(call, "on_message")
        for callback in (f for each in (reader.elements(given) if given else ()) for f in reader.callbacks(each)):
            yield ConsumerEntry(callback.node, callback.node.body, "Kombu", call)
    seen: set[ast.AST] = set()
    for outbound in (each for each in outbounds.calls if each.receives):
        call, broker = outbound.call, outbound.library.name
        callbacks = [f for each in (*call.args, *(k.value for k in call.keywords)) for f in reader.callbacks(each)]
        for callback in callbacks:
            yield ConsumerEntry(callback.node, callback.node.body, broker, call)
        if not callbacks and last_name(call) not in ("iterator", "subscribe", "basic_consume"):
            direct = parent(call) if isinstance(parent(call), ast.For) else None
            around = direct or enclosing(call, LOOPS) or next(iter(outbound.scope.loops), None)
            if isinstance(around, LOOPS) and around not in seen:
                seen.add(around)
                yield ConsumerEntry(call, around.body, broker, call)

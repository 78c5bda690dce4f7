"""Check 2: a handler that has a deadline passes on what is left of it."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_grpc_method
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.syntax import argument, dotted, find, last_name, quoted, receiver, words
from seawall._check.model.values import Foreign, Instance
from seawall._check.rules.contract import RuleVerdict, rule

_MOST_HELPERS = 30
_PASSES_ON = r"time_remaining|time_left|remaining|deadline"
_HEADER = r"^(x.request.(timeout|deadline)|x.deadline|x.timeout|grpc-timeout|x.envoy.expected.rq.timeout)"


@rule(
    "deadline",
    check="Deadline propagation",
    section="Timeouts",
    why="The services further down go on working for a caller that has already given up.",
    fix="Work out the time left before each call, pass it as the timeout, and stop when it is spent.",
    bad="""
        import shop_pb2_grpc

        class Shop(shop_pb2_grpc.ShopServicer):
            def Price(self, request, context):
                return shop_pb2_grpc.RatesStub(self.channel).Today(request, timeout=5)
    """,
    good="""
        import shop_pb2_grpc

        class Shop(shop_pb2_grpc.ShopServicer):
            def Price(self, request, context):
                left = min(5, context.time_remaining())
                return shop_pb2_grpc.RatesStub(self.channel).Today(request, timeout=left)
    """,
)
def deadline(code: Codebase) -> Iterator[RuleVerdict]:
    has_headers = code.anywhere("[xXcC][-_](?i:request.(timeout|deadline)|deadline|timeout|envoy)")
    for scope in code.scopes:
        if scope.is_function and (source := _deadline_of(scope) or (has_headers and _header_of(scope))):
            for reach in code.outbounds.reached(scope.node.body):
                if _waits_for_service(reach):
                    yield _judge(reach, source, code)
    ambient = code.anywhere(r"seawall\.(asgi|wsgi|django)") and {route.handler for route in code.routes}
    yield from _dropped_by_threads(bool(ambient), code)
    for outbound in code.outbounds.calls:
        limit, reach = code.guards.limit(outbound.call), Reach(outbound.call, outbound)
        if limit and last_name(limit.at) == "deadline" and _waits_for_service(reach):
            yield _judge(reach, "`seawall.deadline`", code)
        elif ambient and (outbound.scope in ambient or outbound in code.guard) and _waits_for_service(reach):
            verdict = _judge(reach, "Seawall's middleware", code)
            message = "Seawall's middleware sets a deadline, which this call does not enforce."
            yield RuleVerdict("review", verdict.at, message, verdict.dependency) if verdict.message else verdict


def _dropped_by_threads(has_middleware: bool, code: Codebase) -> Iterator[RuleVerdict]:
    """A deadline lives in a context variable, and an executor's thread starts with none. `to_thread` copies them."""
    by_run = code.deployment.launches or "seawall.auto" in code.imported
    for call in code.calls_named("submit", "map", "run_in_executor"):
        if call not in code.graph.threaded or call in code.graph.detached:
            continue
        given = code.reader.behind([*call.args, *call.keywords], 0)
        if re.search(_PASSES_ON, words([*call.args[1:], *call.keywords][last_name(call) == "run_in_executor" :])):
            continue
        if "copy_context" in given or _is_own_executor(call, code):
            continue
        functions, reaches = code.graph.below([call], _MOST_HELPERS), code.outbounds.through(call)
        reads = [each for function in functions for each in function.calls if _reads_deadline(each, code)]
        limit = code.guards.limit(call)
        is_set_here = limit and last_name(limit.at) == "deadline"
        is_ambient = has_middleware and code.contexts.of(call) == "request"
        is_carried = by_run and isinstance(scope_of(call).node, ast.AsyncFunctionDef)
        guarded = [reach for reach in reaches if reach.outbound in code.guard]
        relies_on_it = reads or ((is_set_here or is_ambient) and guarded) or (is_set_here and reaches)
        if relies_on_it and not is_carried:
            about = next(iter(guarded or reaches), None)
            message = f"{quoted(call)} runs its function without the deadline; hand it `copy_context().run`."
            yield RuleVerdict("defect", call, message, code.dependency(about.outbound) if about else "", about)


def _is_own_executor(call: ast.Call, code: Codebase) -> bool:
    """A subclass, or another library's executor, may carry the context."""
    executor = argument(call, "executor", 0) if last_name(call) == "run_in_executor" else receiver(call)
    values = code.reader.values(executor) if executor else ()
    others = (v for v in values if isinstance(v, Foreign) and not v.path.startswith(("concurrent.", "multiprocessing")))
    return any(others) or any(isinstance(value, Instance) for value in values)


def _reads_deadline(call: ast.Call, code: Codebase) -> bool:
    for value in code.reader.foreign(call.func):
        if value.path == "contextvars.ContextVar().get" and value.calls:
            return "deadline" in words(value.calls[0]) + dotted(call).lower()
    return code.reader.path(call.func) == "seawall.time_left"


def _waits_for_service(reach: Reach) -> bool:
    return reach.outbound.library.kind in ("http", "rpc", "model")


def _deadline_of(function: LexicalScope) -> str:
    if is_grpc_method(function):
        return "the gRPC context"
    if any(binding.kind == "parameter" for binding in function.bindings.get("deadline", [])):
        used = [name for name in find(function.node.body, ast.Name) if name.id == "deadline"]
        return "" if used and not function.mentions(r"^(time|monotonic)$") else "the `deadline` parameter"
    return ""


def _header_of(function: LexicalScope) -> str:
    keys = [call.args[0] for call in function.calls if last_name(call) == "get" and call.args]
    keys += [each.slice for each in find(function.node.body, ast.Subscript) if isinstance(each.ctx, ast.Load)]
    names = [*function.positional, *(str(key.value) for key in keys if isinstance(key, ast.Constant))]
    return "a request header" if any(re.match(_HEADER, name.lower()) for name in names) else ""


def _judge(reach: Reach, source: str, code: Codebase) -> RuleVerdict:
    outbound, dependency = reach.outbound, code.dependency(reach.outbound)
    text = code.reader.behind([*reach.site.args, *reach.site.keywords, *outbound.call.keywords, *outbound.clients])
    limit = code.guards.limit(reach.site)
    if limit and limit.interrupts:
        text += "\n" + code.reader.behind(limit.at)
    handed_on = reach.hops and source == "the gRPC context" and re.search("^(context|ctx)$", text, re.MULTILINE)
    if outbound in code.guard or handed_on or re.search(f"{_PASSES_ON}|{_HEADER}", text, re.MULTILINE):
        return RuleVerdict("pass", reach.site, dependency=dependency)
    if source == "the gRPC context" and code.anywhere(r"ServerInterceptor"):
        return RuleVerdict("review", reach.site, "Only an interceptor could pass the deadline on here.", dependency)
    return RuleVerdict(
        "defect", reach.site, f"There is a deadline from {source}, and this call ignores it.", dependency
    )

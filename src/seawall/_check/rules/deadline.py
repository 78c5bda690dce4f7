"""Check 2: a handler that has a deadline passes on what is left of it."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_grpc_method
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import Scope
from seawall._check.model.syntax import find, last_name
from seawall._check.rules.contract import Verdict, rule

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
def deadline(code: Codebase) -> Iterator[Verdict]:
    has_headers = code.anywhere("[xXcC][-_](?i:request.(timeout|deadline)|deadline|timeout|envoy)")
    for scope in code.scopes:
        if scope.is_function and (source := _deadline_of(scope) or (has_headers and _header_of(scope))):
            for reach in code.outbounds.reached(scope.node.body):
                if _waits_for_service(reach):
                    yield _judge(reach, source, code)
    ambient = code.anywhere(r"seawall\.(asgi|wsgi|django)") and {route.handler for route in code.routes}
    for outbound in code.outbounds.calls:
        limit, reach = code.guards.limit(outbound.call), Reach(outbound.call, outbound)
        if limit and last_name(limit.at) == "deadline" and _waits_for_service(reach):
            yield _judge(reach, "`seawall.deadline`", code)
        elif ambient and (outbound.scope in ambient or outbound in code.guard) and _waits_for_service(reach):
            verdict = _judge(reach, "Seawall's middleware", code)
            message = "Seawall's middleware sets a deadline, which this call does not enforce."
            yield Verdict("review", verdict.at, message, verdict.dependency) if verdict.message else verdict


def _waits_for_service(reach: Reach) -> bool:
    return reach.outbound.library.kind in ("http", "rpc", "model")


def _deadline_of(function: Scope) -> str:
    if is_grpc_method(function):
        return "the gRPC context"
    if any(binding.kind == "parameter" for binding in function.bindings.get("deadline", [])):
        used = [name for name in find(function.node.body, ast.Name) if name.id == "deadline"]
        return "" if used and not function.mentions(r"^(time|monotonic)$") else "the `deadline` parameter"
    return ""


def _header_of(function: Scope) -> str:
    keys = [call.args[0] for call in function.calls if last_name(call) == "get" and call.args]
    keys += [each.slice for each in find(function.node.body, ast.Subscript) if isinstance(each.ctx, ast.Load)]
    names = [*function.positional, *(str(key.value) for key in keys if isinstance(key, ast.Constant))]
    return "a request header" if any(re.match(_HEADER, name.lower()) for name in names) else ""


def _judge(reach: Reach, source: str, code: Codebase) -> Verdict:
    outbound, dependency = reach.outbound, code.dependency(reach.outbound)
    text = code.reader.behind([*reach.site.args, *reach.site.keywords, *outbound.call.keywords, *outbound.clients])
    limit = code.guards.limit(reach.site)
    if limit and limit.interrupts:
        text += "\n" + code.reader.behind(limit.at)
    handed_on = reach.hops and source == "the gRPC context" and re.search("^(context|ctx)$", text, re.MULTILINE)
    if outbound in code.guard or handed_on or re.search(f"{_PASSES_ON}|{_HEADER}", text, re.MULTILINE):
        return Verdict("pass", reach.site, dependency=dependency)
    if source == "the gRPC context" and code.anywhere(r"ServerInterceptor"):
        return Verdict("review", reach.site, "Only an interceptor could pass the deadline on here.", dependency)
    return Verdict("defect", reach.site, f"There is a deadline from {source}, and this call ignores it.", dependency)

"""Check 13: liveness touches no dependency, readiness is not gated on a shared one, and they are two endpoints."""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import RouteEntry
from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import argument, enclosing, find, last_name, mentions, quoted
from seawall._check.reading.manifests import Container
from seawall._check.reading.yaml_nodes import TEMPLATED
from seawall._check.rules.contract import Line, RuleVerdict, rule

_ROLES = {
    "liveness": r"(.*[/_-])?(livez|liveness|is.?alive)([_-]?(check|probe))?|(/|.*(health|probe|status)\w*[/_-])a?live",
    "readiness": r"(.*[/_-])?(readyz|readiness)([_-]?(check|probe))?|(/|/-/|.*(health|probe|status)\w*[/_-])ready",
    "health": r"(.*/)?_*(healthz?|health[_-]?check)",
}
_SIDECARS = r"exporter|/metrics/?$"
_APP = """
    import flask, redis

    app, cache = flask.Flask(__name__), redis.Redis(socket_timeout=1)

    @app.get("/livez")
    def alive():
        {}return "ok"
"""


@rule(
    "probe",
    check="Probes",
    section="Health probes",
    why="When a shared dependency blinks, every instance is restarted or taken out of service at the same moment.",
    fix="Let liveness answer from the process alone, and a separate readiness endpoint from this instance's state.",
    bad=_APP.format("cache.ping()\n        "),
    good=_APP.format(""),
)
def probe(code: Codebase) -> Iterator[RuleVerdict]:
    roles: dict[LexicalScope, set[str]] = defaultdict(set)
    first: dict[LexicalScope, RouteEntry] = {}
    paths = Counter(route.path for route in code.routes)
    probed: dict[str, list[Container]] = defaultdict(list)
    for container in code.containers:
        for each in filter(None, (container.liveness, container.readiness)):
            probed[each.path.partition("?")[0].rstrip("/")].append(container)
    for route in code.routes:
        found = {role for role, pattern in _ROLES.items() if re.fullmatch(pattern, route.path.rstrip("/").lower())}
        for container in probed.get(route.path.rstrip("/"), []):
            # Services that share a repository often share a path, and the manifest speaks of only one of them.
            is_its_own = paths[route.path] == 1 or container.name.replace("-", "_") in _folders(route)
            if is_its_own and not re.search(_SIDECARS, f"{container.name} {route.path}"):
                found.update(_roles_in(container, route))
        if found:
            roles[route.handler] |= found
            first.setdefault(route.handler, route)
    for handler, found in roles.items():
        yield _judge(first[handler], found, code)
    for container in code.containers:
        yield from _judge_manifest(container, first, code)
    for call in code.reader.library_calls if "seawall" in code.imported else ():
        if re.fullmatch(r"seawall\.[\w.]*Health(\(\)\.\w+)?", code.reader.path(call.func)):
            critical = code.reader.is_only(argument(call, "critical"), True)
            yield RuleVerdict(
                "review" if critical else "pass", call, "Readiness is gated on a dependency; is it shared?"
            )


def _folders(route: RouteEntry) -> list[str]:
    return [part.replace("-", "_") for part in route.handler.source.path.with_suffix("").parts]


def _roles_in(container: Container, route: RouteEntry) -> list[str]:
    probes = {"liveness": container.liveness, "readiness": container.readiness}
    path = route.path.rstrip("/")
    return [role for role, each in probes.items() if each and path and each.path.partition("?")[0].rstrip("/") == path]


def _touched(handler: LexicalScope, code: Codebase) -> ast.Call | None:
    for call in handler.calls:
        helpers = [each for function in code.reader.targets.get(call, []) for each in function.calls]
        remote = any(reach.outbound.library.kind != "process" for reach in code.outbounds.through(call))
        if remote or any(code.database.touches(each) or last_name(each) == "ping" for each in [call, *helpers]):
            return call
    for call in find([*handler.decorators, getattr(handler.node, "args", handler.node)], ast.Call):
        providers = code.reader.functions(call.args[0]) if last_name(call) == "Depends" and call.args else []
        reaches = (reach for provider in providers for reach in code.outbounds.below(provider, call))
        if any(reach.outbound.library.name != "SQLAlchemy" for reach in reaches):  # A session connects only when used.
            return call
    return None


def _judge(route: RouteEntry, roles: set[str], code: Codebase) -> RuleVerdict:
    touched = _touched(route.handler, code)
    if touched is None:
        return RuleVerdict("pass", route.at)
    called, at = quoted(touched), route.handler.node
    if "liveness" in roles:
        both = " It also serves readiness." if "readiness" in roles else ""
        message = f"Liveness ({route.path}) touches a dependency in {called}.{both}"
        return RuleVerdict("defect", at, message, fix_at=touched)
    if "readiness" not in roles:
        return RuleVerdict("review", at, "A health endpoint touches a dependency; no probe should use it.", route.path)
    may_catch = enclosing(touched, ast.Try) or any(function.tries for function in code.reader.targets.get(touched, []))
    body = route.handler.node.body
    if may_catch and not find(body, ast.Raise) and not mentions(body, r"^5\d\d$|_5\d\d_|unavailable$|servererror"):
        return RuleVerdict("pass", route.at)
    message = f"Readiness ({route.path}) fails with a shared dependency, in {called}."
    return RuleVerdict("defect", at, message, fix_at=touched)


def _judge_manifest(
    container: Container, routes: dict[LexicalScope, RouteEntry], code: Codebase
) -> Iterator[RuleVerdict]:
    live, ready = container.liveness, container.readiness
    if live is None:
        return
    at = Line(container.file, live.line, container.name)
    is_seawalls = live.path == "/health" and not any(route.path == live.path for route in routes.values())
    if is_seawalls and code.anywhere(r"seawall\.Health|from seawall import .*Health|SEAWALL = [^=]{0,800}HEALTH"):
        yield RuleVerdict("defect", at, "Seawall's /health fails in a drain; liveness belongs on /health/live.")
        return
    if ready is None or live.target != ready.target or TEMPLATED in live.path:
        yield RuleVerdict("pass", at)
        return
    handlers = [handler for handler, route in routes.items() if _roles_in(container, route)]
    is_proxy = re.search(f"{_SIDECARS}|envoy|nginx|proxy", container.name)  # Its own check needs no dependency.
    if live.path and not is_proxy and not (handlers and not any(_touched(handler, code) for handler in handlers)):
        yield RuleVerdict("defect", at, f"{container.name} uses {live.path} for both liveness and readiness.")
    else:
        yield RuleVerdict(
            "review", at, "Liveness and readiness are one check, so an instance cannot drain.", "manifests"
        )

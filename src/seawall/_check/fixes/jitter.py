"""Makes the wait between two attempts random. It only grows, since the old wait may be one that the server asks for."""

import ast

from seawall._check.edits import Edit
from seawall._check.fixes.writing import Project, Unsafe, add_keyword, imported, replace, wrap
from seawall._check.model.loops import is_sleep
from seawall._check.model.retry import JITTER, FoundRetry
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import LOOPS, argument, enclosing, find, is_constant, last_name, mentions
from seawall._check.rules.contract import RuleVerdict

_SLEEPS = {f"{module}.sleep" for module in ("time", "asyncio", "trio", "anyio", "gevent", "eventlet")}
_BIND_TIGHTLY = (ast.Constant, ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def add_jitter(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    retry = project.retries[at]
    if retry.tool in ("a loop", "recursion") and retry.pause != "none":
        return [edit for duration in _durations(retry, project) for edit in _spread(duration)]
    if not isinstance(at, ast.Call):
        raise Unsafe
    if retry.tool == "tenacity":
        return _for_tenacity(at, project)
    if retry.tool == "backoff" and (switch := argument(at, "jitter")) and is_constant(switch, None):
        name, imports = imported(at, "backoff", "random_jitter")
        return [*imports, replace(switch, name)]
    if retry.tool == "Celery" and (countdown := argument(at, "countdown")):
        may_be_none = any(is_constant(each, None) for each in project.code.reader.values(countdown))
        return [] if may_be_none else _spread(countdown)
    raise Unsafe


def _durations(retry: FoundRetry, project: Project) -> list[ast.expr]:
    """Those of the sleeps after a failure. Another sleep in the same loop may only set its pace."""
    loop = retry.at if isinstance(retry.at, LOOPS) else None
    calls = find(loop, ast.Call) if loop else scope_of(retry.at).calls
    sleeps = [call for call in calls if is_sleep(call) and enclosing(call, LOOPS) is loop]
    after_failure = [call for call in sleeps if enclosing(call, ast.ExceptHandler)]
    chosen = after_failure or (sleeps if len(sleeps) == 1 else [])
    if not chosen or not all(call.args and project.code.reader.path(call.func) in _SLEEPS for call in chosen):
        raise Unsafe
    return [call.args[0] for call in chosen]


def _spread(duration: ast.expr) -> list[Edit]:
    module = scope_of(duration).module
    if isinstance(duration, ast.Starred) or mentions(duration, f"{JITTER}|timedelta|^none$|^decimal$"):
        raise Unsafe
    if any(each.name.startswith("temporalio") for found in module.bindings.values() for each in found):
        raise Unsafe  # A workflow is replayed, and must take the same course each time.
    name, imports = imported(duration, "random", "uniform")
    before, after = ("", "") if isinstance(duration, _BIND_TIGHTLY) else ("(", ")")
    return [*imports, *wrap(duration, before, f"{after} * {name}(1, 1.5)")]


def _for_tenacity(call: ast.Call, project: Project) -> list[Edit]:
    wait = argument(call, "wait")
    if wait is None:
        name, imports = imported(call, "tenacity", "wait_random_exponential")
        return [*imports, *add_keyword(call, "wait", f"{name}(multiplier=0.1, max=2)")]
    if not project.code.reader.path(wait).startswith("tenacity.") or not isinstance(wait, _BIND_TIGHTLY):
        raise Unsafe  # Only tenacity's own waits can be added up.
    step = argument(wait, "wait", 0) if isinstance(wait, ast.Call) and last_name(wait) == "wait_fixed" else None
    most = (project.code.reader.number(step) or 2) / 2
    name, imports = imported(call, "tenacity", "wait_random")
    return [*imports, *wrap(wait, "", f" + {name}(0, {most:g})")]

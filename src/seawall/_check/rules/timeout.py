"""Check 1: every call that leaves the process has a timeout that somebody chose."""

import ast
import math
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Outbound
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import FUNCTIONS, argument, last_name, mentions, parent, quoted
from seawall._check.model.timeouts import Wait
from seawall._check.rules.contract import Level, RuleVerdict, rule

_JOBS = ("subprocess", "Celery result")
_QUICK = (
    r"git (rev-parse|rev-list|describe|show|log|status|config|symbolic-ref|update-index|diff[\w-]*)\b"
    r"|(which|uname|hostname|whoami|nproc|clear|cls|chmod|chown|mkdir|kill)\b|\S+ (--version|-version|-V)$"
)
_NO_REPLY_DUE = r"generate_presigned\w+|generate_db_auth_token|pubsub|b[lr]pop|a?close"


@rule(
    "timeout",
    check="Timeout",
    section="Timeouts",
    why="A dependency that hangs keeps this thread or task, and the calls behind it, until none is left to serve.",
    fix="Give the call a timeout a little above the dependency's slowest normal answer, and below any outer limit.",
    bad="""
        import requests

        def rates():
            return requests.get("https://rates.example/today").json()
    """,
    good="""
        import requests

        def rates():
            return requests.get("https://rates.example/today", timeout=2).json()
    """,
)
def timeout(code: Codebase) -> Iterator[RuleVerdict]:
    for outbound, waits in code.waits.items():
        if outbound.library.kind == "process" and _is_stopped_otherwise(outbound, code):
            continue
        for wait in waits:
            cause = outbound.call if outbound.makes_client and not outbound.scope.is_function else code.origin(outbound)
            level, message = _judge(wait, outbound, code)
            yield RuleVerdict(level, wait.at, message, code.dependency(outbound), cause=cause)
    timed = {outbound.library.name for outbound, waits in code.waits.items() if waits}
    for outbound in (each for each in code.outbounds.calls if each.library.name not in timed):
        message = "The timeout cannot be seen: its client is made elsewhere."
        yield RuleVerdict("review", outbound.call, message, code.dependency(outbound))
    yield from _protected_functions(code)
    yield from _django_databases(code)


def _is_stopped_otherwise(process: Outbound, code: Codebase) -> bool:
    if last_name(process.call) in ("communicate", "wait"):
        return process.scope.mentions("^(kill|killpg|terminate|send_signal)$")
    return re.match(r"timeout( |$)", code.reader.text(argument(process.call, "args", 0))) is not None


def _protected_functions(code: Codebase) -> Iterator[RuleVerdict]:
    """Those in which no call is known."""
    judged = {guard.use for guard in code.guard.values()}
    for guard, covered in code.guards.protected.items():
        bodies = [statement for node in covered if isinstance(node, FUNCTIONS) for statement in node.body]
        if guard.use not in judged and not code.outbounds.reached(bodies):
            in_place = code.reader.is_only(argument(guard.use, "thread"), False)
            unseen = in_place and "time_left" not in code.reader.behind([*bodies, guard.use], 2)
            message = "With `thread=False` the function must hand `time_left()` to its client; that was not seen."
            yield RuleVerdict("review" if unseen else "pass", guard.use, message, guard.name)


def _judge(wait: Wait, outbound: Outbound, code: Codebase) -> tuple[Level, str]:
    library, longest = outbound.library, code.numbers.longest_timeout
    called = quoted(wait.at)
    if wait.how == "hidden":
        return "review", f"The timeout cannot be seen: {wait.note}."
    if wait.how == "default" and library.kind == "process" and _may_be_the_job(outbound.call):
        return "review", "A child process has no time limit; it may be meant to run for as long as it likes."
    if wait.how == "default" and library.kind == "process" and _is_quick_command(outbound.call, code):
        return "review", "A child process has no time limit; it seems only to ask this machine something."
    if wait.how != "set" and library.name in _JOBS and code.contexts.is_only_for_scripts(wait.at):
        return "review", "A script or command waits with no limit; whoever runs it can stop it."
    if wait.how == "default" and outbound.makes_client and (excuse := _needs_none(outbound, code)):
        return "review", excuse
    if wait.how == "off":
        return "defect", f"{called} has no timeout: {wait.note}."
    if wait.how == "default" and wait.seconds == math.inf:
        newer = next((first for first, change in library.since.items() if "default_timeout" in change), None)
        version = f" before version {newer}, which the project does not require" if newer else ""
        option = library.timeout_options[0]
        return "defect", f"{called} has no timeout: `{option}` is not set, and {library.name} has no default{version}."
    if wait.seconds is None:
        return "pass", ""
    if wait.how == "default" and wait.seconds > longest:
        return "defect", f"{called} is left at {library.name}'s default timeout of {wait.seconds:g} s."
    outer = code.guards.limit(wait.at)
    guard = code.guard.get(outbound)
    if wait.how == "set" and not guard and outer and outer.seconds and wait.seconds > outer.seconds:
        return "defect", f"{called} may wait {wait.seconds:g} s, inside an outer limit of {outer.seconds:g} s."
    if guard and (allowed := code.reader.number(guard.setting("timeout"))) and wait.seconds > allowed:
        return "defect", f"{called} may block for {wait.seconds:g} s, and {guard.name}'s {allowed:g} s cannot stop it."
    if guard and (total := code.reader.number(guard.setting("total_timeout"))) and wait.seconds > total:
        return "defect", f"One attempt may take {wait.seconds:g} s, but all of them only {total:g} s."
    if guard and (inner := code.reader.number(argument(wait.at, "timeout"))) and inner > wait.seconds:
        return "defect", f"{called} may wait {inner:g} s, inside {guard.name}'s timeout of {wait.seconds:g} s."
    if wait.seconds > longest and "timeout" in code.numbers.set_by_team:
        return "defect", f"{called} may wait {wait.seconds:g} s; your standards allow {longest:g} s."
    if wait.seconds > longest:
        return "review", f"The timeout is longer than {longest:g} s."
    return "pass", ""


def _is_quick_command(call: ast.Call, code: Codebase) -> bool:
    given = argument(call, "args", 0)
    return (
        given is not None and re.match(_QUICK, " ".join(map(code.reader.text, code.reader.elements(given)))) is not None
    )


def _may_be_the_job(call: ast.Call) -> bool:
    """A program that only waits for its child, ends with it or exits with its status is a launcher."""
    is_last = scope_of(call).source.tree.body[-1] is parent(call)
    return is_last or last_name(call) == "wait" or last_name(parent(call)) in ("exit", "SystemExit")


def _needs_none(client: Outbound, code: Codebase) -> str:
    if argument(client.call, "async_") and client.library.name == "psycopg":
        return "An asynchronous connection is limited by the loop that polls it, if at all."
    used = code.methods_used.get(client.call, set())
    if used and all(re.fullmatch(_NO_REPLY_DUE, name) for name in used):
        return "A client has no timeout, and was seen only to sign addresses or to wait for messages."
    return ""


def _django_databases(code: Codebase) -> Iterator[RuleVerdict]:
    for module in (scope for scope in code.scopes if scope.outer is None and "django" in code.imported):
        for binding in module.bindings.get("DATABASES", [])[:1]:
            if binding.kind != "value" or not mentions(parent(binding.at) or binding.at, "postgres|mysql|oracle"):
                continue
            limited = any(f"{part}_timeout" in scope_of(binding.at).source.text for part in ("statement", "connect"))
            limited = limited or code.anywhere(r"""["']seawall\.django(\.apps\.\w+)?["']""")
            message = "Django's database settings show no connect or statement timeout; the server may set one."
            yield RuleVerdict("pass" if limited else "review", binding.at, message, "Django database")

"""The sketches for the rules on retries. A library's retry gets an option, and a hand-written one gets a line."""

import ast

from seawall._check.edits import Edit
from seawall._check.fixes.drawing import (
    Sketch,
    after,
    at_end,
    at_start,
    before,
    guard,
    in_file_of,
    instead,
    with_option,
)
from seawall._check.fixes.writing import Project, Unsafe, end, wrap
from seawall._check.model.loops import is_sleep
from seawall._check.model.outbound import Reach
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import scope_of, spelled_out
from seawall._check.model.syntax import FUNCTIONS, LOOPS, argument, enclosing, find, is_constant, last_name, parent
from seawall._check.rules.contract import RuleVerdict

_WAIT = "random.uniform(0, SECONDS * 2**ATTEMPT)"
_KEY = "KEY_MADE_OUTSIDE_THE_RETRY"
_JITTER = {
    "tenacity": ("wait", "wait_random_exponential(max=SECONDS)"),
    "backoff": ("jitter", "backoff.full_jitter"),
    "urllib3": ("backoff_jitter", "SECONDS"),
    "stamina": ("wait_jitter", "SECONDS"),
    "retrying": ("wait_jitter_max", "MILLISECONDS"),
    "retry": ("jitter", "(0, SECONDS)"),
    "Celery": ("retry_backoff", "True"),
}
_ATTEMPTS = {
    "tenacity": ("stop", "stop_after_attempt({})"),
    "backoff": ("max_tries", "{}"),
    "stamina": ("attempts", "{}"),
    "retrying": ("stop_max_attempt_number", "{}"),
    "retry": ("tries", "{}"),
}
_RETRIES = {"urllib3": "total", "Celery": "max_retries", "Dramatiq": "max_retries"}
_ERRORS = {
    "tenacity": ("retry", "retry_if_exception(IS_TRANSIENT)"),
    "backoff": ("giveup", "IS_PERMANENT"),
    "stamina": ("on", "IS_TRANSIENT"),
    "retrying": ("retry_on_exception", "IS_TRANSIENT"),
    "urllib3": ("status_forcelist", "RETRYABLE_STATUSES"),
    "Celery": ("autoretry_for", "TRANSIENT_ERRORS"),
    "Dramatiq": ("retry_when", "IS_TRANSIENT"),
}


def _retry(at: ast.AST, project: Project) -> FoundRetry:
    if at not in project.retries:
        raise Unsafe
    return project.retries[at]


def _is_asked_for(retry: FoundRetry) -> bool:
    """Whether it is a call such as `self.retry()` or a function's call of itself, as against a declaration."""
    return retry.tool == "recursion" or (retry.tool == "Celery" and enclosing(retry.at, ast.stmt) is not None)


def _in_dependency(at: ast.AST, project: Project, name: str, value: str) -> list[Edit]:
    """Seawall's retry is set where its `Dependency` is made, which may be in another file."""
    guards = (*project.code.guards.protected, *project.code.guard.values())
    made = in_file_of(at, *(each.made for each in guards if each.use is at))
    if isinstance(made, ast.Call) and last_name(made) == "Dependency":
        return with_option(made, name, value)
    return before(at, f"DEPENDENCY = seawall.Dependency(NAME, {name}={value})  # Where it is made.")


def _jitter(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    retry = _retry(at, project)
    if retry.tool == "Seawall":
        return _in_dependency(at, project, "retry", "seawall.Retry()")
    if retry.tool in ("a loop", "recursion"):
        sleeps = [call for call in find(retry.handlers or at, ast.Call) if is_sleep(call) and call.args]
        if sleeps:
            return instead(sleeps[0].args[0], _WAIT)
        is_async = isinstance(scope_of(at).node, ast.AsyncFunctionDef)
        sleep = f"{'await asyncio' if is_async else 'time'}.sleep({_WAIT})"
        if not isinstance(at, LOOPS):
            return before(at, sleep)
        return at_end(next((each.body for each in retry.handlers if each.body), at.body), sleep)
    if _is_asked_for(retry):
        return with_option(at, "countdown", _WAIT.replace("ATTEMPT", "self.request.retries"))
    if isinstance(at, ast.Call) and argument(at, "retry_jitter"):
        return with_option(at, "retry_jitter", "True")
    if last_name(at) == "HTTPAdapter":
        return with_option(at, "max_retries", "Retry(RETRIES, backoff_factor=SECONDS, backoff_jitter=SECONDS)")
    return declared(at, *_JITTER.get(retry.tool, ("wait", "RANDOM_WAIT")))


def declared(at: ast.AST, name: str, value: str) -> list[Edit]:
    """Also for a decorator that has no parentheses yet."""
    if isinstance(at, (ast.Name, ast.Attribute)) and isinstance(at := in_file_of(at, spelled_out(at)), ast.Call):
        return with_option(at, name, value)
    if isinstance(at, (ast.Name, ast.Attribute)):
        return wrap(at, "", f"({name}={value})")
    return with_option(at, name, value)


def _limited(retry: FoundRetry, attempts: str, retries: str) -> list[Edit]:
    at = retry.at
    if isinstance(at, (ast.For, ast.AsyncFor)):
        return instead(at.iter, f"range({attempts})")
    if isinstance(at, ast.While) and is_constant(at.test, True) and end(at.test)[0] == at.lineno:
        return [Edit(at.lineno, at.col_offset, end(at.test)[1], f"for attempt in range({attempts})")]
    if isinstance(at, ast.While):
        return [*before(at, "attempt = 0"), *at_start(at.body, f"(attempt := attempt + 1) > {attempts}", "raise ERROR")]
    if retry.tool == "recursion" or last_name(at) in ("delay", "apply_async"):
        return guard(at, f"ATTEMPT >= {attempts}", "raise ERROR")
    if retry.tool in _ATTEMPTS:
        name, value = _ATTEMPTS[retry.tool]
        return declared(at, name, value.format(attempts))
    return declared(
        at, "max_retries" if last_name(at) == "HTTPAdapter" else _RETRIES.get(retry.tool, "retries"), retries
    )


def _bounded(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if isinstance(at, ast.While) and at not in project.retries:  # It is a poll.
        return at_start(at.body, "time.monotonic() > DEADLINE", "raise TimeoutError")
    retry = _retry(at, project)
    if retry.tool == "Seawall":
        return _in_dependency(at, project, "retry", "seawall.Retry(attempts=ATTEMPTS)")
    return _limited(retry, "ATTEMPTS", "RETRIES")


def _not_nested(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    """The retry that is next to the failure stays."""
    retry = _retry(at, project)
    if retry.tool != "Seawall":
        return _limited(retry, "1", "0")
    for outbound in (reach.outbound for reach in project.code.retries[retry] if reach.outbound.library.retries):
        if (client := in_file_of(at, *outbound.clients)) is not at and outbound.library.name != "boto3":
            return with_option(client, outbound.library.retry_options[0], "0")
    return _in_dependency(at, project, "retry", "None")


def _classified(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if isinstance(at, ast.Attribute) and at.attr == "response":
        return wrap(at, "", " is not None")
    if isinstance(at, ast.Name) and verdict.fix_at is at and last_name(parent(at)) == "retry":
        return wrap(at, "exc=", "")
    if isinstance(verdict.fix_at, FUNCTIONS):  # It is a task that never asks for its retries.
        return declared(at, "autoretry_for", "TRANSIENT_ERRORS")
    if isinstance(keeper := verdict.fix_at, ast.ExceptHandler):  # It keeps the errors from the retry.
        is_here = in_file_of(at, keeper) is keeper
        return at_end(keeper.body, "raise") if is_here else before(at, "RAISE_AGAIN_IN_THE_HANDLER_BELOW_THIS_RETRY")
    if verdict.fix_at:  # The retry is inside a transaction.
        return before(at, "BEGIN_THE_TRANSACTION_INSIDE_THIS_RETRY")
    retry = _retry(at, project)
    if retry.tool == "Seawall":
        return _in_dependency(at, project, "transient", "TRANSIENT_ERRORS")
    if retry.tool == "retry" and isinstance(at, ast.Call) and at.args:
        return instead(at.args[0], "TRANSIENT_ERRORS")
    if not isinstance(at, LOOPS) and not _is_asked_for(retry):
        return declared(at, *_ERRORS.get(retry.tool, ("exceptions", "TRANSIENT_ERRORS")))
    if handler := next((each for each in retry.handlers if each.body and in_file_of(at, each) is each), None):
        return at_start(handler.body, f"not IS_TRANSIENT({handler.name or 'ERROR'})", "raise")
    check = ("if 400 <= STATUS and STATUS not in RETRYABLE_STATUSES:", "    raise ERROR")
    if not isinstance(at, LOOPS):
        return before(at, *check)
    return after(in_file_of(at, *(reach.site for reach in project.code.retries[retry]), at.body[0]), *check)


def with_key(at: ast.AST, write: Reach, key: str) -> list[Edit]:
    """Gives the key to the write, or to the last call on the way there that is in this file."""
    call, library = in_file_of(at, *reversed(write.calls)), write.outbound.library
    if call is at and call not in write.calls:
        raise Unsafe
    if library.kind == "mail":  # No mail server takes a key.
        return guard(write.site, f"not RECORD_ONCE({key})", "return")
    if call is not write.outbound.call or library.kind != "http":
        return with_option(call, "row_ids" if library.name == "BigQuery" else "idempotency_key", key)
    if headers := argument(write.outbound.call, "headers"):
        return wrap(headers, "{**", f', "Idempotency-Key": {key}}}')
    return with_option(call, "headers", f'{{"Idempotency-Key": {key}}}')


def _keyed(at: ast.AST, verdict: RuleVerdict, project: Project) -> list[Edit]:
    if verdict.about and in_file_of(at, verdict.about.site) is verdict.about.site:
        return with_key(at, verdict.about, _KEY)
    retry = _retry(at, project)
    if retry.tool == "urllib3" and isinstance(at, ast.Call):
        name = "method_whitelist" if argument(at, "method_whitelist") else "allowed_methods"
        return with_option(at, name, "Retry.DEFAULT_ALLOWED_METHODS")
    return with_option(at, "idempotent", "False") if retry.tool == "Seawall" else _limited(retry, "1", "0")


RETRY_SKETCHES: dict[str, Sketch] = {
    "retry-safety": _keyed,
    "jitter": _jitter,
    "unbounded-retry": _bounded,
    "retry-classification": _classified,
    "nested-retry": _not_nested,
}

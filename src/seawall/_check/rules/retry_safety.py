"""Check 3: a write is retried only with an idempotency key."""

import ast
import re
from collections.abc import Iterator
from dataclasses import replace

from seawall._check.model.codebase import Codebase
from seawall._check.model.deliveries import branches
from seawall._check.model.forwarding import forwarded
from seawall._check.model.idempotency_keys import has_key, is_new_each_time, is_sometimes_none
from seawall._check.model.intent import is_best_effort, is_history
from seawall._check.model.libraries import is_one_of, raiser_of, unlisted_library
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import (
    argument,
    can_both_run,
    dotted,
    enclosing,
    find,
    holds,
    is_constant,
    last_name,
    mentions,
    parent,
    quoted,
    start,
    words,
)
from seawall._check.rules.contract import GRAVEST_FIRST, Level, Line, RuleVerdict, about_retry, rule

_MOST_WRITES = 6
_MAYBE_KEY = r"request.?id$"  # More often it is there for tracing.
_SAFE_POSTS = r"(?i)(?<!non-)(?<!non)(?<!not )idempoten|graphql|search|query"
_SEES_REPEATS = r"^409$|conflict|already|duplicate"
_LOOKS_FOR_ROW = r"^(exists|delete|retries|integrityerror|ignore_conflicts)$|attempt"
_LOOKS_FOR = r"(^|_)(search|find|look_?up|exists|list|query)(_|$)|^get_\w*by_"
_REPEATABLE = (  # Many APIs use POST for these.
    r"(?<![a-z])(search|query|graphql|token|login|auth\w*|lookup|embed\w*|completions?|rerank|verify|validate|fetch|get"
    r"|list|read|check|predict|translate|generate|(un)?(register|link|subscribe)|delete|remove|upsert|set"
    r"|update|sync|index|revoke|cancel|(de)?activate|enable|disable|refresh|setup|ensure|download|convert|parse|extract"
    r"|scrape|render|classify|transcribe|chat|count|status|info|find|load|retrieve|poll|execute|oauth2?|upload"
    r"|metrics?|telemetry|heartbeat|ping|purge|invalidat\w+|flush|evict)(?![a-z])"
)


@rule(
    "retry-safety",
    check="Retry safety",
    section="Retry",
    why="After a timeout the first attempt may have succeeded, so the retry charges, sends or creates a second time.",
    fix="Make one idempotency key outside the retry and send it with every attempt, or do not retry this write.",
    bad="""
        import requests, stamina

        @stamina.retry(on=requests.Timeout, attempts=3)
        def charge(order):
            requests.post("https://pay.example/charges", json=order, timeout=2)
    """,
    good="""
        import requests, stamina

        @stamina.retry(on=requests.Timeout, attempts=3)
        def charge(order, key):
            requests.post("https://pay.example/charges", json=order, headers={"Idempotency-Key": key}, timeout=2)
    """,
)
def retry_safety(code: Codebase) -> Iterator[RuleVerdict]:
    for retry, reaches in code.retries.items():
        writes = [reach for reach in reaches if code.outbounds.is_write(reach) and _comes_before(reach, retry)]
        writes = sorted(writes, key=lambda write: not code.outbounds.is_payment(write))[:_MOST_WRITES]
        verdicts = [_verdict(retry, write, code) for write in writes] if _may_repeat_effect(retry) else []
        if retry.resends_posts and not reaches:
            may_be_safe = re.search(_SAFE_POSTS, scope_of(retry.at).source.text)
            message = "This policy sends every POST again, and no idempotency key was seen."
            verdicts = [RuleVerdict("review" if may_be_safe else "defect", retry.at, message)]
        elif (
            not reaches
            and not retry.clients
            and retry.tool not in ("urllib3", "Seawall")
            and not retry.is_default
            and not retry.reconnects
        ):
            verdicts = [RuleVerdict("review", retry.at, "What is retried cannot be seen; it may be a write.")]
        worst = min(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level), default=RuleVerdict("pass", retry.at))
        yield about_retry(retry, worst)
        if _may_repeat_effect(retry) and worst.level != "defect":
            yield from _forwarded_payments(retry, code)
            yield from _repeated_inserts(retry, reaches, code)
    for mesh in code.deployment.mesh_retries:
        if mesh.resends_posts:
            at, message = (
                Line(mesh.file, mesh.line, mesh.tool),
                "`non_idempotent` lets nginx send a POST a second time.",
            )
            yield RuleVerdict("defect", at, message, next(iter(mesh.hosts), ""))


def _forwarded_payments(retry: FoundRetry, code: Codebase) -> Iterator[RuleVerdict]:
    """Each is judged where it is handed to the helper, since that is where its key belongs."""
    for payment in filter(code.outbounds.is_payment, forwarded(retry.body, code)):
        verdict = _verdict(retry, payment, code)
        if verdict.level == "defect" and not has_key(payment, payment.outbound.scope.node.body, code):
            yield about_retry(retry, replace(verdict, at=payment.site, cause=scope_of(retry.at).node))


def _repeated_inserts(retry: FoundRetry, reaches: list[Reach], code: Codebase) -> Iterator[RuleVerdict]:
    """A task is retried from its top, and Django has by then committed the row that it added."""
    if not retry.is_queued or retry.is_default or code.database.has_sessions or mentions(retry.body, _LOOKS_FOR_ROW):
        return
    for insert in filter(code.database.inserts, find(retry.body, ast.Call)):
        if code.database.in_transaction(insert) or branches(insert) or is_history(dotted(insert)):
            continue
        later = (each for each in reaches if each.outbound.is_slow and start(each.site) > start(insert))
        if any(can_both_run(insert, each.site) and code.outbounds.failure_escapes(each) for each in later):
            message = f"Each attempt adds the row at line {insert.lineno} again, before the call that may fail."
            yield about_retry(retry, RuleVerdict("defect", retry.at, message, code.retried_dependency(retry)))
            return


def _comes_before(write: Reach, retry: FoundRetry) -> bool:
    """False for a write on a branch that ends before the task can ask for its retry, or that only the last takes."""
    if retry.is_queued and any(_is_for_last_attempt(each, write.site) for each in branches(write.site)):
        return False
    is_asked_here = retry.tool == "Celery" and retry.handlers and scope_of(write.site) is scope_of(retry.at)
    return not is_asked_here or enclosing(write.site, ast.Try) is not None or can_both_run(write.site, retry.at)


def _is_for_last_attempt(branch: ast.AST, call: ast.Call) -> bool:
    match branch:
        case ast.If(test=ast.Compare(left=ast.Attribute(attr="retries"), ops=[op], comparators=[limit])):
            reached = (ast.Eq, ast.GtE, ast.Gt) if holds(branch.body, call) else (ast.NotEq, ast.Lt)
            return isinstance(op, reached) and mentions(limit, "max|limit")
    return False


def _may_repeat_effect(retry: FoundRetry) -> bool:
    if retry.reconnects:
        return False
    if retry.tool == "urllib3":
        return retry.resends_posts
    if retry.clients:  # Seawall's clients judge each request themselves, unless told that all are safe.
        claims = (argument(client, "idempotent") for client in retry.clients)
        return any(claim and not is_constant(claim, False) for claim in claims)
    if retry.catches or retry.statuses:
        refused = all(is_one_of("unsent_errors", name) for name in retry.catches) and retry.statuses <= {429}
        return retry.selective or not refused
    return True


def _verdict(retry: FoundRetry, write: Reach, code: Codebase) -> RuleVerdict:
    level, message = _judge(retry, write, code)
    if level == "defect" and retry.is_default and not code.outbounds.is_payment(write):
        level, message = "review", f"{retry.tool} retries a task that fails, and this one writes with no key."
    return RuleVerdict(level, retry.at, message, code.dependency(write.outbound), write)


def _judge(retry: FoundRetry, write: Reach, code: Codebase) -> tuple[Level, str]:
    outbound, is_payment = write.outbound, code.outbounds.is_payment(write)
    if has_key(write, retry.body, code) and not is_sometimes_none(write, code):
        is_new = is_new_each_time(write, retry.body, code)
        return ("defect", "Each attempt makes a new idempotency key.") if is_new else ("pass", "")
    if any(is_constant(argument(client, "idempotency_keys"), True) for client in outbound.clients):
        return ("pass", "") if retry.tool == "Seawall" else ("defect", "Each attempt makes a new idempotency key.")
    if doubt := _doubt(retry, write, code) or (not is_payment and _may_be_harmless(retry, write, code)):
        return "review", doubt
    inner = f", by way of {quoted(write.site)}," if write.hops else ""
    what = "payment" if is_payment else "write"
    return "defect", f"The {what} in {quoted(outbound.call)}{inner} is retried with no idempotency key."


def _doubt(retry: FoundRetry, write: Reach, code: Codebase) -> str:
    outbound = write.outbound
    text = f"{words(retry.body)}\n{code.reader.behind([outbound.call, write.site], 2)}"
    if re.search(_MAYBE_KEY, text, re.MULTILINE) or outbound.scope.mentions(_MAYBE_KEY):
        return "A retried write has a request id; does the server dedupe by it?"
    callee = code.reader.bindings(outbound.call.func) if isinstance(outbound.call.func, ast.Name) else []
    if any(each.kind == "parameter" for each in callee) and any(each.arg is None for each in outbound.call.keywords):
        return "Its callers say what is retried; they may write with no key."
    if outbound.publishes:
        return "A retried publish may be delivered twice."
    if "?" in outbound.verbs and not write.hops and "post" not in _verbs_asked_of(outbound, code):
        return "Any method is retried; its callers may write."
    if retry.catches and not any(_may_follow(write, error, retry, code) for error in retry.catches):
        return "A write is retried, after errors that may all come before it."
    return ""


def _may_be_harmless(retry: FoundRetry, write: Reach, code: Codebase) -> str:
    """Reasons that are good enough for any write but a payment."""
    outbound = write.outbound
    beside = [each for handler in retry.handlers for each in getattr(parent(handler), "handlers", ())]
    handlers = [*find(retry.body, ast.ExceptHandler), *beside]
    tests = [each.test for each in find(retry.body, ast.If)] + [each.type for each in handlers if each.type]
    if outbound.verbs & {"post", "patch"} == {"patch"} or mentions(tests, _SEES_REPEATS):
        return "A retried write may be harmless the second time."
    if _looks_before_writing(retry, write, code):
        return "A retried write follows a look-up, which may find what an earlier attempt made."
    if outbound.library.kind == "cache" and (write.hops or retry.use or retry.is_queued):
        return "A counter or list in a cache may be changed twice."
    names = [outbound.url, scope_of(write.site).name, *(last_name(call) for call in write.calls[:-1])]
    is_read = outbound.library.kind == "http" and re.search(_REPEATABLE, " ".join(names).lower())
    is_far = write.hops > (4 if outbound.library.kind == "mail" else 3)
    is_far = is_far or not (retry.reads_result or code.outbounds.failure_escapes(write))
    if retry.tool == "Seawall" or is_read or is_far or is_best_effort(*names[1:]):
        return "A write with no idempotency key is retried; it may be safe."
    return ""


def _looks_before_writing(retry: FoundRetry, write: Reach, code: Codebase) -> bool:
    """Whether each attempt asks the same dependency, and writes only on some answers."""
    tests = [each.test for each in find(scope_of(write.site).node.body, ast.If) if start(each) < start(write.site)]
    tested = {name.id for name in find(tests, ast.Name)}
    for reach in code.retries[retry]:
        if scope_of(reach.site) is not scope_of(write.site) or start(reach.site) >= start(write.site):
            continue
        is_same = code.dependency(reach.outbound) == code.dependency(write.outbound)
        if is_same and re.search(_LOOKS_FOR, last_name(reach.site).lower()):
            kept = enclosing(reach.site, ast.Assign)
            if reach.site in find(tests, ast.Call) or (kept and dotted(kept.targets[0]) in tested):
                return True
    return False


def _verbs_asked_of(outbound: Outbound, code: Codebase) -> set[str]:
    callers = code.reader.callers.get(outbound.scope, [])
    given = (each for call in callers for each in [*call.args[:3], argument(call, "method")])
    return {text.lower() for each in given for text in code.reader.strings(each)}


def _may_follow(write: Reach, error: str, retry: FoundRetry, code: Codebase) -> bool:
    """Whether this error can come once the write has gone out: from the write itself, or from a later step."""
    name = error.rpartition(".")[2]
    if name in ("Exception", "BaseException", "OSError", "IOError", "TimeoutError") or error == "ConnectionError":
        return True
    if "." not in error:  # The project's own error counts if the way to the write raises it, or cannot be seen not to.
        helpers = (each for call in write.calls[1:] for each in scope_of(call).node.body)
        raised = find([*retry.body, *helpers], ast.Raise)
        return error != "?" and (not write.hops or bool(raised))
    raiser = raiser_of(error)
    kind = write.outbound.library.kind
    if raiser and not set(raiser.modules).isdisjoint(write.outbound.library.modules):
        kind = raiser.kind  # One package may have several entries, as boto3 has.
    if raiser and raiser.kind != kind and not (raiser.kind == "http" and kind == "api"):
        later = (each for each in code.retries[retry] if start(each.site) >= start(write.site))
        raising = (each for each in later if each.outbound.library.kind == raiser.kind)
        return raiser.kind == "database" or any(can_both_run(write.site, each.site) for each in raising)
    is_own = error.partition(".")[0] in (write.outbound.library.name, *write.outbound.library.modules)
    if not is_own and not raiser and kind == "mail" and unlisted_library(package := error.partition(".")[0]):
        return any(
            each.outbound.library.name == package and start(each.site) > start(write.site)
            for each in code.retries[retry]
        )
    is_transient = is_one_of("status_errors", error) or is_one_of("transport_errors", error)
    return is_transient or (is_own and write.outbound.library.kind == "api")

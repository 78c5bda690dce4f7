"""Check 3: a write is retried only with an idempotency key."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.libraries import is_one_of
from seawall._check.model.outbound import Outbound, Reach
from seawall._check.model.retry import Retry
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import argument, find, is_constant, last_name, mentions, quoted, words
from seawall._check.rules.contract import GRAVEST_FIRST, Verdict, about_retry, rule

_MOST_WRITES = 6
_KEY = r"idempoten|dedup|client_?(request)?token|transaction.?id$|txn.?id"
_MAYBE_KEY = r"request.?id$"  # More often it is there for tracing.
_SEES_REPEATS = r"^409$|conflict|already|duplicate"
_PAYS = r"(?<![a-z])(charge|payment|payout|refund|transfer)s?/?$"
_REPEATABLE = (  # Many APIs use POST for these.
    r"(?<![a-z])(search|query|graphql|token|login|auth\w*|lookup|embed\w*|completions?|rerank|verify|validate|fetch|get"
    r"|list|read|check|predict|translate|generate|(un)?(register|link|subscribe)|delete|remove|upsert|set"
    r"|update|sync|index|revoke|cancel|(de)?activate|enable|disable|refresh|setup|ensure|download|convert|parse|extract"
    r"|scrape|render|classify|transcribe|chat|count|status|info|find|load|retrieve|poll|execute|oauth2?|upload"
    r"|metrics?|telemetry|heartbeat|ping)(?![a-z])"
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
def retry_safety(code: Codebase) -> Iterator[Verdict]:
    for retry, reaches in code.retries.items():
        writes = [reach for reach in reaches if code.outbounds.is_write(reach)][:_MOST_WRITES]
        verdicts = [_judge(retry, write, code) for write in writes] if _may_repeat_effect(retry) else []
        if retry.resends_posts and not reaches:
            verdicts = [Verdict("review", retry.at, "POST is retried, and the calls cannot be seen.")]
        elif not reaches and not retry.clients and retry.tool not in ("urllib3", "Seawall"):
            verdicts = [Verdict("review", retry.at, "What is retried cannot be seen; it may be a write.")]
        worst = min(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level), default=Verdict("pass", retry.at))
        yield about_retry(retry, worst)


def _may_repeat_effect(retry: Retry) -> bool:
    if retry.tool == "urllib3":
        return retry.resends_posts
    if retry.clients:  # Seawall's clients judge each request themselves, unless told that all are safe.
        claims = (argument(client, "idempotent") for client in retry.clients)
        return any(claim and not is_constant(claim, False) for claim in claims)
    if retry.catches or retry.statuses:
        refused = all(is_one_of("unsent_errors", name) for name in retry.catches) and retry.statuses <= {429}
        return retry.selective or not refused
    return True


def _judge(retry: Retry, write: Reach, code: Codebase) -> Verdict:
    outbound, dependency = write.outbound, code.dependency(write.outbound)
    text = f"{words(retry.body)}\n{code.reader.behind([outbound.call, write.site], 2)}".replace("idempotency_keys", "")
    text = re.sub(r"(?m)^idempotent$", "", text)  # Seawall's own options are no key.
    has_key = bool(re.search(_KEY, text, re.MULTILINE)) or outbound.scope.mentions(f"(?!idempoten(t|cy_keys)$)({_KEY})")
    makes_keys = any(is_constant(argument(client, "idempotency_keys"), True) for client in outbound.clients)
    if has_key or makes_keys:
        if _new_key_each_time(retry, code) if has_key else retry.tool != "Seawall":
            return Verdict("defect", retry.at, "Each attempt makes a new idempotency key.", dependency)
        return Verdict("pass", retry.at)
    if re.search(_MAYBE_KEY, text, re.MULTILINE) or outbound.scope.mentions(_MAYBE_KEY):
        return Verdict(
            "review", retry.at, "A retried write has a request id; does the server dedupe by it?", dependency
        )
    if outbound.publishes:
        return Verdict("review", retry.at, "A retried publish may be delivered twice.", dependency)
    if outbound.verbs & {"post", "patch"} == {"patch"} or mentions(retry.body, _SEES_REPEATS):
        return Verdict("review", retry.at, "A retried write may be harmless the second time.", dependency)
    if "?" in outbound.verbs and not write.hops and "post" not in _verbs_asked_of(outbound, code):
        return Verdict("review", retry.at, "Any method is retried; its callers may write.", dependency)
    if retry.catches and not any(map(_may_follow_the_write, retry.catches)):
        return Verdict("review", retry.at, "A write is retried, after errors that may all come before it.", dependency)
    purpose = f"{outbound.url} {scope_of(write.site).name} {outbound.scope.name} {last_name(write.site)}".lower()
    if (
        (retry.tool == "Seawall" and not re.search(_PAYS, outbound.url))
        or write.hops > 2
        or (outbound.library.kind == "http" and re.search(_REPEATABLE, purpose))
    ):
        return Verdict("review", retry.at, "A POST with no idempotency key is retried; it may be safe.", dependency)
    return Verdict(
        "defect", retry.at, f"The write in {quoted(write.site)} is retried with no idempotency key.", dependency
    )


def _verbs_asked_of(outbound: Outbound, code: Codebase) -> set[str]:
    callers = code.reader.callers.get(outbound.scope, [])
    given = (each for call in callers for each in [*call.args[:3], argument(call, "method")])
    return {text.lower() for each in given for text in code.reader.strings(each)}


def _may_follow_the_write(error: str) -> bool:
    is_the_projects_own = "." not in error and error != "?"
    return is_the_projects_own or is_one_of("status_errors", error) or is_one_of("transport_errors", error)


def _new_key_each_time(retry: Retry, code: Codebase) -> bool:
    pairs: list[tuple[str, ast.expr]] = [(each.arg or "", each.value) for each in find(retry.body, ast.keyword)]
    pairs += [(words(each.targets), each.value) for each in find(retry.body, ast.Assign)]
    for mapping in find(retry.body, ast.Dict):
        pairs += [(words(key), value) for key, value in zip(mapping.keys, mapping.values, strict=True) if key]
    keys = [value for key, value in pairs if "idempoten" in key]
    assignments = set(find(retry.body, ast.Assign))
    for name in find(list(keys), ast.Name):
        bindings = code.reader.bindings(name)
        if len(bindings) == 1 and bindings[0].at in assignments and bindings[0].value:
            keys.append(bindings[0].value)
    fresh = (value for value in keys if not find(value, (ast.BoolOp, ast.IfExp)))
    return any(re.search("^(uuid4|token_hex|token_urlsafe)$", words(value), re.MULTILINE) for value in fresh)

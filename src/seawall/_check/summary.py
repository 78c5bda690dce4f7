"""The summaries of a run: the thirteen checks, each dependency's protection, and the questions for a person."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.failures import catches
from seawall._check.model.guards import Guard
from seawall._check.model.outbound import Outbound
from seawall._check.model.timeouts import Wait
from seawall._check.result import Check, DependencyRow, Finding, Question, Skipped, Status
from seawall._check.rules import RULES
from seawall._check.rules.breaker import breaker_of
from seawall._check.rules.contract import RuleVerdict

_NONE = "none seen"
_MOST_LISTED = 4


def checklist(
    verdicts: dict[str, list[RuleVerdict]],
    findings: list[Finding],
    ignored: Counter[str],
    in_baseline: Counter[str],
    skipped: list[Skipped],
) -> Iterator[Check]:
    rules_of: dict[str, list[str]] = defaultdict(list)
    for rule in RULES.values():
        rules_of[rule.check].append(rule.name)
    for number, (name, rules) in enumerate(rules_of.items(), 1):
        levels = Counter(finding.level for finding in findings if finding.rule in rules)
        status: Status = "pass" if any(verdicts.get(rule) for rule in rules) else "not applicable"
        if levels["defect"]:
            status = "fail"
        elif levels["review"] or any(in_baseline[rule] or rule not in verdicts for rule in rules):
            status = "needs review"  # What is in the baseline or switched off has not passed.
        elif any(name == "Probes" or not each.path.lower().endswith((".yaml", ".yml")) for each in skipped):
            status = "needs review"  # Nor has a file that was not read.
        total = sum(ignored[rule] + in_baseline[rule] for rule in rules)
        yield Check(number, name, status, rules, levels["defect"], levels["review"], total)


def dependencies(code: Codebase, fallbacks: list[RuleVerdict]) -> Iterator[DependencyRow]:
    uses: dict[str, list[Outbound]] = defaultdict(list)
    for outbound in code.outbounds.at.values():
        if not outbound.makes_client or code.waits[outbound]:
            uses[code.dependency(outbound)].append(outbound)
    retried: dict[Outbound, list[str]] = defaultdict(list)
    for retry, reaches in code.retries.items():
        for reach in reaches:
            retried[reach.outbound].append(retry.describe())
    on_failure: dict[str, list[str]] = defaultdict(list)
    for verdict in fallbacks:
        on_failure[verdict.dependency].append(verdict.message if verdict.level == "pass" else "silent")
    handled = {verdict.at for verdict in fallbacks}
    for reach in (reach for catch in catches(code) for reach in catch.reaches):
        handled.add(reach.outbound.call)
    for name, outbounds in sorted(uses.items()):
        calls = [each for each in outbounds if not each.makes_client]
        on_failure[name] += [_NONE for each in calls if each.call not in handled]
        yield DependencyRow(
            name,
            outbounds[0].library.kind,
            len(calls),
            _listed(_timeout(wait) for each in outbounds for wait in code.waits[each]),
            _listed(text for each in calls for text in retried[each] or [_built_in(each, code)]),
            _listed(breaker_of(each, code) or _NONE for each in calls),
            _listed(on_failure[name]),
        )
    called = {guard.name for guard in code.guard.values()}
    functions: dict[str, list[Guard]] = defaultdict(list)
    for guard in (each for each in code.guards.protected if each.name not in called):
        functions[guard.name].append(guard)
    retry_at = {retry.at: retry.describe() for retry in code.retries}
    for name, guards in functions.items():
        limits = (code.reader.number(guard.setting("timeout")) for guard in guards)
        yield DependencyRow(
            name,
            "function",
            len(guards),
            _listed(f"{seconds:g} s" if seconds else "set" for seconds in limits),
            _listed(retry_at.get(guard.use, _NONE) for guard in guards),
            _listed("Seawall" if guard.has("breaker") else _NONE for guard in guards),
            _listed("Seawall's Fallback" if guard.has_fallback else _NONE for guard in guards),
        )


def _listed(texts: Iterable[str]) -> str:
    """A lack of protection comes first, so that it is never among those cut off."""
    kinds = sorted(dict.fromkeys(texts), key=lambda text: text not in ("none", _NONE))
    more = [f"and {len(kinds) - _MOST_LISTED} more"] if len(kinds) > _MOST_LISTED else []
    return "; ".join(kinds[:_MOST_LISTED] + more) or _NONE


def _timeout(wait: Wait) -> str:
    if wait.seconds is None:
        return "set" if wait.how == "set" else "not visible"
    return "none" if wait.seconds == math.inf else f"{wait.seconds:g} s{' (default)' * (wait.how == 'default')}"


def _built_in(outbound: Outbound, code: Codebase) -> str:
    library = outbound.library
    holders = [*library.holders, library.retries_in]
    if any(code.reader.options(each, library.retry_options, holders).given for each in outbound.clients):
        return "set on the client"
    return f"{library.retries} built in" if library.retries else _NONE


def questions(found: list[DependencyRow], verdicts: dict[str, list[RuleVerdict]]) -> list[Question]:
    remote = [each for each in found if each.kind != "process"]
    workflows = {verdict.dependency for verdict in verdicts.get("compensation", [])} - {""}
    asked = [
        Question(
            "refuse or degrade",
            "When it is down, should the request fail, or go on with a lesser answer?",
            [each.name for each in remote if _NONE in each.fallback or "silent" in each.fallback],
        ),
        Question(
            "timeout values",
            "The code has no latency figures. How slow are its slowest normal answers, and is the timeout longer?",
            [each.name for each in remote],
        ),
        Question(
            "breaker thresholds",
            "At its traffic, how many failures mean an outage, and how long should the breaker stay open?",
            [each.name for each in remote if each.breaker != _NONE],
        ),
        Question(
            "orchestration or choreography",
            "Should one coordinator drive these steps, or each service react to the one before?",
            sorted(workflows),
        ),
        Question(
            "polling or change capture",
            "Should the outbox be read by polling, which is simpler, or from the database's log, which is quicker?",
            sorted({v.dependency for v in verdicts.get("dual-write", []) if v.level == "defect"}),
        ),
        Question(
            "breaker for a minor dependency",
            "Is it called seldom enough, or far enough from users, that a timeout alone will do?",
            [each.name for each in remote if _NONE in each.breaker],
        ),
    ]
    return [question for question in asked if question.about]

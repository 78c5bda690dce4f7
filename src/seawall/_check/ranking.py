"""Groups findings by their root cause, and puts the most harmful group first.

Harm is the product of three weights: what goes wrong, what the code does to others, and who waits for it.
"""

from collections.abc import Iterable

from seawall._check.result import Context, Effect, Finding

_RULES = {
    "retry-safety": 8,
    **dict.fromkeys(("idempotent-consumer", "dual-write", "fire-and-forget", "compensation"), 5),
    **dict.fromkeys(("timeout", "unbounded-retry", "nested-retry", "blocking-call", "probe", "silent-fallback"), 4),
    "open-transaction": 3,
    **dict.fromkeys(("jitter", "retry-budget"), 1),
}
_OTHER_RULES = 2
_EFFECTS: dict[Effect, float] = {"payment": 5, "write": 1.5, "none": 1}
_CONTEXTS: dict[Context, float] = {"request": 3, "task": 2, "unknown": 1.5, "script": 0.3}


def harm(finding: Finding) -> float:
    return _RULES.get(finding.rule, _OTHER_RULES) * _EFFECTS[finding.effect] * _CONTEXTS[finding.context]


def groups(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Each group has one rule and one cause, and starts with its worst finding."""
    found: dict[tuple[str, str], list[Finding]] = {}
    for finding in sorted(findings, key=harm, reverse=True):
        found.setdefault((finding.rule, finding.cause.key), []).append(finding)
    return sorted(found.values(), key=lambda group: (-harm(group[0]), -len(group)))

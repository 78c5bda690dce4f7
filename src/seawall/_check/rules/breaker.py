"""Check 7: each dependency has a breaker, or a recorded reason why it needs none."""

from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Outbound
from seawall._check.model.scopes import scope_of
from seawall._check.rules.contract import Level, RuleVerdict, rule


@rule(
    "breaker",
    check="Circuit breaker",
    section="Circuit breaker",
    why="While a dependency is down, every call to it waits out its whole timeout and adds to its load.",
    fix="Put one breaker in front of the dependency, or record why not with `# seawall: ignore[breaker] reason`.",
    bad="""
        import requests

        def rates():
            return requests.get("https://rates.example/today", timeout=2)
    """,
    good="""
        import pybreaker, requests

        rates_breaker = pybreaker.CircuitBreaker()

        @rates_breaker
        def rates():
            return requests.get("https://rates.example/today", timeout=2)
    """,
)
def breaker(code: Codebase) -> Iterator[RuleVerdict]:
    for outbound in code.outbounds.calls:
        if outbound.library.kind != "process":
            level: Level = "pass" if breaker_of(outbound, code) else "review"
            yield RuleVerdict(
                level, outbound.call, "No breaker was seen.", code.dependency(outbound), cause=code.origin(outbound)
            )
    judged = {guard.name for guard in code.guard.values()}
    for guard in {*code.guard.values(), *code.guards.protected}:
        if guard.made and scope_of(guard.made).is_function and scope_of(guard.made) in code.handlers:
            message = "This dependency is made anew for each request, so its breaker and budget remember nothing."
            yield RuleVerdict("defect", guard.made, message, guard.name)
        elif guard.has("breaker"):
            yield RuleVerdict("pass", guard.use)
        elif guard.name not in judged:
            yield RuleVerdict("review", guard.use, "No breaker was seen.", guard.name)


def breaker_of(outbound: Outbound, code: Codebase) -> str:
    if (guard := code.guard.get(outbound)) and guard.has("breaker"):
        return "Seawall"
    if (protected := code.auto.of(outbound)) and code.contexts.of(outbound.call) in protected:
        return "seawall run"
    return "a breaker library" if code.guards.has_breaker(outbound) else ""

"""Check 4: a retry waits a random time, stops, and has a budget."""

from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.polls import endless_polls
from seawall._check.model.retry import FoundRetry
from seawall._check.model.retry_doubts import IS_WAITING
from seawall._check.model.scopes import owner_of
from seawall._check.rules.contract import RuleVerdict, about_retry, rule

_WITH = """
    import requests
    from tenacity import retry, retry_if_exception_type, stop_after_attempt, wait_fixed, wait_random_exponential

    @retry({}, retry=retry_if_exception_type(requests.Timeout))
    def rates():
        return requests.get("https://rates.example/today", timeout=2)
"""
_WELL_SHAPED = _WITH.format("stop=stop_after_attempt(3), wait=wait_random_exponential(max=5)")
_PAUSES = {"none": "with no wait", "fixed": "after a fixed wait", "growing": "after a growing wait with no jitter"}


def _chosen(code: Codebase) -> Iterator[FoundRetry]:
    return (retry for retry in code.retries if not retry.is_default)


@rule(
    "jitter",
    check="Retry shape",
    section="Retry",
    why="Callers that failed together come back together, and knock the dependency over again as it recovers.",
    fix="Wait a random time between zero and a limit that doubles with each attempt.",
    bad=_WITH.format("stop=stop_after_attempt(3), wait=wait_fixed(2)"),
    good=_WELL_SHAPED,
)
def jitter(code: Codebase) -> Iterator[RuleVerdict]:
    for retry in _chosen(code):
        dependency = code.retried_dependency(retry)
        if retry.pause == "jittered":
            yield RuleVerdict("pass", retry.at)
        elif retry.pause == "unknown":
            yield RuleVerdict("review", retry.at, "The wait between attempts cannot be seen.", dependency)
        elif retry.pause == "none" and retry.attempts == 2:
            yield RuleVerdict("review", retry.at, "One retry follows at once.", dependency)
        else:
            message = f"This retry ({retry.tool}) tries again {_PAUSES[retry.pause]}."
            yield about_retry(retry, RuleVerdict("defect", retry.at, message, dependency))


@rule(
    "unbounded-retry",
    check="Retry shape",
    section="Retry",
    why="During an outage no caller ever finishes, and each one adds load for as long as it lasts.",
    fix="Stop after a few attempts or at the deadline, and let the error out.",
    bad=_WITH.format("wait=wait_random_exponential(max=5)"),
    good=_WELL_SHAPED,
)
def unbounded_retry(code: Codebase) -> Iterator[RuleVerdict]:
    for loop in endless_polls(code):
        yield RuleVerdict("defect", loop, "This poll has no limit, so work that is stuck holds its worker for ever.")
    most = code.numbers.most_attempts
    for retry in _chosen(code):
        dependency = code.retried_dependency(retry)
        if retry.bounded is None:
            yield RuleVerdict("review", retry.at, "What ends this retry cannot be seen.", dependency)
        elif not retry.bounded:
            message = f"This retry ({retry.tool}) has no limit on attempts."
            verdict = RuleVerdict("defect", retry.at, message, dependency)
            # A wait needs an end too, unless it is part of starting up.
            is_starting = code.contexts.of(retry.at) == "script" or not owner_of(retry.at).is_function
            yield verdict if retry.doubt == IS_WAITING and not is_starting else about_retry(retry, verdict)
        elif not retry.attempts or retry.attempts <= most:
            yield RuleVerdict("pass", retry.at)
        elif "attempts" in code.numbers.set_by_team:
            message = f"This retry makes {retry.attempts:g} attempts; your standards allow {most}."
            yield about_retry(retry, RuleVerdict("defect", retry.at, message, dependency))
        else:
            yield RuleVerdict("review", retry.at, f"More than {most} attempts are made.", dependency)


@rule(
    "retry-budget",
    check="Retry shape",
    section="Retry",
    why="Three attempts for every call triple the load on a dependency just when it is failing.",
    fix="Let all callers of a dependency share a budget, so that retries stay near a tenth of its calls.",
    bad=_WELL_SHAPED,
    good="""
        import seawall, seawall.requests

        session = seawall.requests.Session(seawall.Dependency("rates", timeout=2))

        def rates():
            return session.get("https://rates.example/today")
    """,
)
def retry_budget(code: Codebase) -> Iterator[RuleVerdict]:
    for retry in (each for each in _chosen(code) if not each.reconnects):
        message = "Retries have no shared budget; whether that matters depends on the traffic."
        yield RuleVerdict("pass" if retry.has_budget else "review", retry.at, message, code.retried_dependency(retry))

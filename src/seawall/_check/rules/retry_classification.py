"""Check 5: only a failure that may pass by itself is retried."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.failures import is_raised_for
from seawall._check.model.libraries import is_base_error, is_one_of, unlisted_library
from seawall._check.model.retry import STATUS, FoundRetry
from seawall._check.model.syntax import ancestors, find, last_name, mentions
from seawall._check.rules.contract import RuleVerdict, about_retry, rule
from seawall._check.rules.futile_retries import doomed_retries, idle_settings, misplaced_errors, skipped_status_tests

_ARGUABLE = {409, 413, 420, 423, 449, 499}
_HTTP_ERRORS = ("requests.", "httpx", "aiohttp.")  # These carry a status only after raise_for_status.
_ONLY_FOR_STATUSES = r"requests\..*HTTPError|.*\.(HTTPStatusError|ClientResponseError)"


@rule(
    "retry-classification",
    check="Retry classification",
    section="Retry",
    why="A bad request or a bug fails the same way each time. Retrying it adds load and delays the error.",
    fix="Retry connection errors, timeouts and the statuses that your standards list. Let all else out at once.",
    bad="""
        import requests, stamina

        @stamina.retry(on=Exception, attempts=3)
        def rates():
            requests.get("https://rates.example/today", timeout=2).raise_for_status()
    """,
    good="""
        import requests, stamina

        @stamina.retry(on=(requests.ConnectionError, requests.Timeout), attempts=3)
        def rates():
            requests.get("https://rates.example/today", timeout=2).raise_for_status()
    """,
)
def retry_classification(code: Codebase) -> Iterator[RuleVerdict]:
    yield from skipped_status_tests(code)
    yield from doomed_retries(code)
    yield from idle_settings(code)
    yield from misplaced_errors(code)
    for retry in (each for each in code.retries if not each.is_default):
        dependency = code.retried_dependency(retry)
        if retry.obstacle:
            message = f"This retry ({retry.tool}) never runs: {retry.obstacle.reason}."
            yield RuleVerdict("defect", retry.at, message, dependency, fix_at=retry.obstacle.handler)
        elif fault := _wrong_status(retry, code) or (not retry.selective and _wrong_error(retry, code)):
            yield about_retry(retry, RuleVerdict("defect", retry.at, f"This retry ({retry.tool}) {fault}.", dependency))
        elif 403 in retry.statuses - code.numbers.retryable_statuses:
            yield RuleVerdict(
                "review", retry.at, "A 403 is retried, which suits only a server that throttles so.", dependency
            )
        elif "?" in retry.catches:
            yield RuleVerdict("review", retry.at, "Which errors are retried cannot be seen.", dependency)
        else:
            yield RuleVerdict("pass", retry.at)


def _wrong_status(retry: FoundRetry, code: Codebase) -> str:
    if 400 in retry.statuses:
        return "repeats a bad request (400)"
    wrong = retry.statuses - code.numbers.retryable_statuses
    if "statuses" not in code.numbers.set_by_team:
        wrong = {status for status in wrong if 400 <= status < 500} - _ARGUABLE
        wrong -= {403} if 429 in retry.statuses else set()  # Some servers throttle with either.
    return f"repeats status {', '.join(f'{status:g}' for status in sorted(wrong))}" if wrong else ""


def _wrong_error(retry: FoundRetry, code: Codebase) -> str:
    if {"Exception", "BaseException"} & set(retry.catches):
        return "" if _sorts_errors_first(retry) else "repeats every exception, a bug or a 4xx included"
    own = {name for name in retry.catches if "." not in name}
    reaches = filter(code.outbounds.failure_escapes, code.retries[retry] if own else ())
    if any(is_raised_for(400, own, reach, code) for reach in reaches) and not _sorts_errors_first(retry):
        return f"repeats {' or '.join(sorted(own))}, which a 4xx also raises"
    for name in retry.catches:
        if is_one_of("client_errors", name):
            return f"repeats {name.rpartition('.')[2]}, which will not pass by itself"
        if _carries_any_status(name, retry.body, code) and not _sorts_errors_first(retry):
            lasting = "a permanent one" if is_base_error(name) or "SMTP" in name else "a 4xx"
            return f"repeats every {name.rpartition('.')[2]}, {lasting} included"
    retried = {name.rpartition(".")[2] for name in retry.catches} | {"TryAgain"}
    for raised in (each for each in find(retry.body, ast.Raise) if last_name(each.exc) in retried):
        around = [node for node in ancestors(raised) if isinstance(node, (ast.If, ast.ExceptHandler, ast.match_case))]
        if around and isinstance(handler := around[0], ast.ExceptHandler) and not mentions(handler, STATUS):
            for name in code.reader.type_names(handler.type):
                if _carries_any_status(name, retry.body, code):
                    return f"repeats every {name.rpartition('.')[2]}, a 4xx included"
    return ""


def _sorts_errors_first(retry: FoundRetry) -> bool:
    """Whether the retried code keeps a client error from reaching the retry."""
    handlers = [each for each in find(retry.body, ast.ExceptHandler) if not find(each, ast.Raise)]
    if retry.tool not in ("a loop", "recursion", "Celery") and any(
        mentions(h.type or h, "^exception$") for h in handlers
    ):
        return True
    tests = [each.test for each in find(retry.body, ast.If) if mentions(each.test, STATUS)]
    return "Exception" not in retry.catches and mentions(tests, r"^[45]\d\d$|server_error|client_error|retry")


def _carries_any_status(error: str, body: list[ast.AST], code: Codebase) -> bool:
    if is_base_error(error) and unlisted_library(error.partition(".")[0]):
        return True
    if not is_one_of("status_errors", error) or error.startswith("urllib3."):
        return False
    if not error.startswith(_HTTP_ERRORS) or re.fullmatch(_ONLY_FOR_STATUSES, error):
        return True
    reached = [reach.outbound for reach in code.outbounds.reached(body)]
    makers = [client for outbound in reached for client in outbound.clients]
    return mentions([*body, *makers], "raise_for_status") or any(e.scope.mentions("raise_for_status") for e in reached)

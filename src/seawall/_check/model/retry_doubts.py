"""Code that has a retry's shape and may be something else: a poll, a supervisor, a prompt or a lost race."""

import ast
import re

from seawall._check.model.libraries import raiser_of
from seawall._check.model.outbound import Reach
from seawall._check.model.reader import Reader
from seawall._check.model.retry import Retry
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import enclosing, find, last_name, mentions

_WAITS = r"not (yet )?(up|ready|available)|\b(is|be|comes?) (up|ready)\b|waiting for|still (running|pending|processing)"
_UNFINISHED = r"^(pending|running|processing|in.progress|queued|ready|done|completed?|finished|issued|active)$"
_SERVES = r"^(\w+_)?(worker|serve|forever|listen|consume|consuming|supervise)$"
_RACES = r"deadlock|integrityerror|serializationfailure|could not serialize|staledata|watcherror"


def doubt_about(retry: Retry, reaches: list[Reach], reader: Reader) -> str:
    if retry.tool in ("Seawall", "urllib3"):
        return ""
    is_written = retry.tool in ("a loop", "recursion")
    region = [retry.at] if retry.tool == "a loop" else retry.body
    if retry.tool != "Celery" and (mentions(region, _WAITS) or _raises_until_finished(retry)):
        return "it may be waiting for something to be ready"
    if not is_written:
        return ""
    if re.search(_RACES, " ".join(retry.catches).lower()) or mentions(find(region, ast.ExceptHandler), _RACES):
        return "it may be repeating a transaction that lost a race"
    calls = find(retry.body, ast.Call)
    helpers = [each for call in calls for function in reader.targets.get(call, []) for each in function.calls]
    if any(isinstance(call.func, ast.Name) and call.func.id in ("input", "getpass") for call in (*calls, *helpers)):
        return "it may be asking a person again"
    names = [scope_of(retry.at).name, *map(last_name, calls)]
    if isinstance(retry.at, ast.While) and any(re.search(_SERVES, name) for name in names):
        return "it may be keeping a worker alive"
    if retry.pause == "none" and not reaches and not any(map(_is_remote_error, retry.catches)):
        return "no remote call was seen in it"
    return ""


def _raises_until_finished(retry: Retry) -> bool:
    branches = (enclosing(each, (ast.If, ast.ExceptHandler)) for each in find(retry.body, ast.Raise))
    return any(isinstance(branch, ast.If) and mentions(branch.test, _UNFINISHED) for branch in branches)


def _is_remote_error(name: str) -> bool:
    return bool(raiser_of(name) or re.search("Connect|Timeout|Transport|Network|HTTP", name))

"""Loops that ask again and again whether something elsewhere has finished."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.loops import bound_of
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import DEFINITIONS, LOOPS, enclosing, find, last_name, mentions, walk

_PROGRESS = r"status(?!_code)|state$|ready|done$|finished|complete|pending|running|progress"
_ASKS = ("refresh_from_db", "refresh", "ready")
_LIMITS = r"time_?limit|time_?out|deadline|max_wait"


def endless_polls(code: Codebase) -> Iterator[ast.While]:
    """Those that keep a request or a task waiting, with no count and no clock to end them."""
    retries = {retry.at for retry in code.retries}
    for loop in dict.fromkeys(enclosing(call, LOOPS) for call in code.calls_named("sleep")):
        if not isinstance(loop, ast.While) or loop in retries or code.contexts.of(loop) not in ("request", "task"):
            continue
        function, own = scope_of(loop), list(walk(loop.body, (*DEFINITIONS, *LOOPS)))
        leaving = (each for each in own if isinstance(each, ast.If) and find(each, (ast.Break, ast.Return)))
        tests = [loop.test, *(each.test for each in leaving)]
        if not re.search(_PROGRESS, code.reader.behind(tests, 1), re.MULTILINE) or not _only_asks(loop, code):
            continue
        names = find(tests, ast.Name)  # A request's own `timeout=` does not limit the loop.
        is_limited = mentions([*names, *function.decorators], _LIMITS) or enclosing(loop, ast.AsyncWith)
        can_run_out = any(last_name(each) == "next" for each in find(tests, ast.Call))
        if not (is_limited or can_run_out) and not bound_of(loop, own, [], code.reader)[0]:
            yield loop


def _only_asks(loop: ast.While, code: Codebase) -> bool:
    """A loop that writes or yields does its work in each round."""
    calls = find(loop, ast.Call)
    reaches = code.outbounds.reached(loop)
    asks = reaches or code.database.gives_rows(loop.test) or any(last_name(each) in _ASKS for each in calls)
    writes = any(code.database.distance(each) is not None and last_name(each) != "commit" for each in calls)
    return bool(asks) and not writes and not find(loop, (ast.Yield, ast.YieldFrom))

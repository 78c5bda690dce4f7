"""The shape of a hand-written wait between two attempts."""

import ast
import re

from seawall._check.model.loops import is_sleep
from seawall._check.model.outbound import Outbounds
from seawall._check.model.reader import Reader
from seawall._check.model.retry import JITTER, Pause
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import dotted, find, is_log, last_name, parent


def pause_in(steps: list[ast.AST], reader: Reader, outbounds: Outbounds) -> Pause:
    """The wait in the statements that run between two attempts."""
    calls = [call for call in find(steps, ast.Call) if not is_log(call) or _has_sleep(call, reader)]
    helpers = [f for call in calls if not outbounds.through(call) for f in reader.targets.get(call, [])]
    sleeps = [call for call in (*calls, *(call for helper in helpers for call in helper.calls)) if is_sleep(call)]
    durations = [given for call in sleeps for given in [*call.args, *(k.value for k in call.keywords)][:1]]
    waiting = [loop.test for loop in find(steps, ast.While) if any(map(is_sleep, find(loop, ast.Call)))]
    if durations:
        return pause_of(waiting or list(dict.fromkeys(durations)), reader)
    waits = any(re.search("sleep|wait|backoff|back_off|delay|pause|throttle", dotted(call).lower()) for call in calls)
    return "unknown" if waits else "none"


def _has_sleep(call: ast.Call, reader: Reader) -> bool:
    return any(is_sleep(each) for function in reader.targets.get(call, ()) for each in function.calls)


def pause_of(durations: list[ast.expr], reader: Reader) -> Pause:
    """The shape of a hand-written wait."""
    text = reader.behind(durations)
    if re.search(JITTER, text) or "get_exponential_backoff_interval" in text:
        return "jittered"
    if all(reader.number(each) is not None for each in durations):
        return "fixed"
    if re.search("retry.after|rate.?limit.reset", text):  # The server chooses the time.
        return "unknown"
    values = [value for each in durations for value in reader.values(each)]
    if any(isinstance(value, ast.BinOp) for value in values) or re.search("attempt|tries$|^min$", text, re.MULTILINE):
        return "growing"
    opaque = any(isinstance(each, ast.Call) and each not in reader.targets for each in durations)
    if opaque or "reset" in text or any(_is_worked_out_elsewhere(each, reader) for each in durations):
        return "unknown"
    rebound = (each for each in durations if isinstance(each, ast.Name))
    grows = any(
        isinstance(parent(b.at), ast.AugAssign) for each in rebound for b in scope_of(each).bindings.get(each.id, [])
    )
    return "growing" if grows else "fixed"


def _is_worked_out_elsewhere(duration: ast.expr, reader: Reader) -> bool:
    """As in `for delay in delays()` and `delay = policy.next()`."""
    bindings = reader.bindings(duration) if isinstance(duration, ast.Name) else []
    calls = [each.value for each in bindings if isinstance(each.value, ast.Call) and each.value not in reader.targets]
    return any(last_name(call) not in ("get", "getenv", "int", "float", "range") for call in calls)

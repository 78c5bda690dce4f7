"""What a helper of the form `helper(function, *arguments)` calls, for each of its callers."""

import ast
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import Binding, inner_call, scope_of
from seawall._check.model.syntax import Region, find

_MOST_CALLERS = 200


def forwarded(region: Region, code: Codebase) -> Iterator[Reach]:
    """The outbound calls that are handed to a helper, where the region is in that helper or calls it."""
    for call in find(region, ast.Call):
        if parameter := _called_parameter(call, code):
            for caller in code.reader.callers.get(code.reader.function_of(parameter), [])[:_MOST_CALLERS]:
                yield from _handed(parameter, caller, code)
        for helper in code.reader.targets.get(call, ()):
            for parameter in filter(None, (_called_parameter(each, code) for each in helper.calls)):
                yield from _handed(parameter, call, code)


def _called_parameter(call: ast.Call, code: Codebase) -> Binding | None:
    """Only where the helper adds no argument of its own, which might be a key."""
    if not isinstance(call.func, ast.Name) or any(each.arg for each in call.keywords):
        return None
    if not all(isinstance(each, ast.Starred) for each in call.args):
        return None
    bindings = code.reader.bindings(call.func)
    is_parameter = [each.kind for each in bindings] == ["parameter"]
    return bindings[0] if is_parameter and not scope_of(call).mentions("idempoten") else None


def _handed(parameter: Binding, caller: ast.Call, code: Codebase) -> list[Reach]:
    given = code.reader.given(parameter, caller)
    if isinstance(given, ast.Lambda):
        return code.outbounds.reached(given.body)
    if given not in caller.args or isinstance(given, ast.Call) or not code.reader.foreign(given):
        return []
    outbound = code.outbounds.recognise(inner_call(caller, caller.args.index(given)))
    return [Reach(caller, outbound)] if outbound and not outbound.makes_client else []

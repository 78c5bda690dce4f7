"""Whether a write carries a key by which its server can tell a repeat."""

import ast
import re
from collections.abc import Iterator

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Reach
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import Region, dotted, enclosing, find, is_constant, is_log, last_name, walk, words

# Seawall's own options, `idempotent` and `idempotency_keys`, are no key.
_KEY = re.compile(
    r"(?im)^(?!idempoten(t|cy_keys)$)"
    r"(row_ids$|.*(idempoten|dedup(?!ed|licated)|client_?(request)?token|paypal.request.id|api_request_key))"
)
_KEY_IF_SENT = re.compile(r"(?im)(transaction|txn|webhook|delivery).?id$")
_RANDOM = r"(?m)^(uuid4|uuid1|token_hex|token_urlsafe|get_random_string)$"


def has_key(write: Reach, around: Region, code: Codebase) -> bool:
    """Looks in the code `around` the write's site, then down the calls that lead to it.

    A wrapper whose key is a parameter has none when its caller leaves that out.
    """
    calls = write.calls
    # The transaction that a refund names is the payment. Far down, a "refund" may only be a report of one.
    is_refund = write.hops <= 1 and "refund" in dotted(write.site).lower()
    if _names_key(around, code):
        return True
    for call, inner in zip(calls, [*calls[1:], None], strict=True):
        given = [each for each in (*call.args, *call.keywords) if not _is_blank(each, code)]
        sent = code.reader.behind(given, 2 if inner is None else 0)
        if _KEY.search(sent) or (_KEY_IF_SENT.search(sent) and not is_refund):
            return True
        if inner is not None:
            function = scope_of(inner)
            parameters = [
                b[0] for name, b in function.bindings.items() if b[0].kind == "parameter" and _KEY.match(name)
            ]
            if parameters:
                values = (code.reader.given(each, call) or each.value for each in parameters)
                if not all(is_constant(value, None) for value in values):
                    return True
                return any(len(function.bindings[each.name]) > 1 for each in parameters)  # It makes its own.
            if _names_key(function.node.body, code):
                return True
    return False


def _is_blank(given: ast.AST, code: Codebase) -> bool:
    value = given.value if isinstance(given, ast.keyword) else given
    if isinstance(value, ast.Dict):
        return not _names_key(value, code) and any(key and _KEY.match(code.reader.text(key)) for key in value.keys)
    return _is_empty(value, code)


def _is_empty(value: ast.AST, code: Codebase) -> bool:
    values = code.reader.values(value) if isinstance(value, ast.expr) else ()
    return bool(values) and all(isinstance(each, ast.Constant) and each.value in (None, "") for each in values)


def _names_key(region: Region, code: Codebase) -> bool:
    nodes = list(walk(region))
    unset = {id(each) for key, value in _pairs(nodes) if _is_empty(value, code) for each in walk(key)}
    unset |= {id(each) for call in nodes if isinstance(call, ast.Call) and is_log(call) for each in walk(call)}
    for node in (each for each in nodes if id(each) not in unset):
        text = node.arg if isinstance(node, ast.keyword) else last_name(node) or getattr(node, "value", "")
        is_remark = isinstance(node, ast.Constant) and " " in str(text)[:200]
        if isinstance(text, str) and not is_remark and not isinstance(node, ast.Call) and _KEY.match(text[:200]):
            return True
    return False


def _pairs(nodes: list[ast.AST]) -> Iterator[tuple[ast.AST, ast.expr]]:
    """Each keyword, mapping key and assigned name, with its value."""
    for node in nodes:
        if isinstance(node, ast.keyword):
            yield node, node.value
        elif isinstance(node, ast.Assign):
            yield node.targets[0], node.value
        elif isinstance(node, ast.Dict):
            yield from ((key, value) for key, value in zip(node.keys, node.values, strict=True) if key)


def is_sometimes_none(write: Reach, code: Codebase) -> bool:
    """Whether the key starts as None, and is set only on a branch that this caller does not choose."""
    calls = write.calls
    for caller, call in zip([None, *calls], calls, strict=False):
        for key in (each.value for each in call.keywords if "idempoten" in (each.arg or "")):
            bindings = code.reader.bindings(key) if isinstance(key, ast.Name) else []
            branches = [enclosing(each.at, ast.If) for each in bindings if not is_constant(each.value, None)]
            if len(branches) == len(bindings) or any(each.kind != "value" for each in bindings):
                continue
            passed = {each.arg for each in caller.keywords} if caller else set()
            tested = {name.id for branch in filter(None, branches) for name in find(branch.test, ast.Name)}
            is_open = all(branch and not branch.orelse for branch in branches)
            return is_open and tested.isdisjoint({*passed, last_name(key)})
    return False


def is_new_each_time(write: Reach, around: list[ast.AST], code: Codebase) -> bool:
    """Whether the key is a random one that is made inside the code which runs again."""
    nodes = list(walk([*around, *(each for call in write.calls[1:] for each in scope_of(call).node.body)]))
    named = ((key.arg or "" if isinstance(key, ast.keyword) else words(key), value) for key, value in _pairs(nodes))
    keys = [value for key, value in named if "idempoten" in key]
    inside = set(nodes)
    for name in find(list(keys), ast.Name):
        bindings = code.reader.bindings(name)
        if len(bindings) == 1 and bindings[0].at in inside and bindings[0].value:
            keys.append(bindings[0].value)
    is_guarded = any("idempoten" in words(each.test) for each in nodes if isinstance(each, ast.If))
    fresh = (value for value in keys if not find(value, (ast.BoolOp, ast.IfExp)))
    return not is_guarded and any(re.search(_RANDOM, words(value)) for value in fresh)

"""Questions about the shape of code that need no knowledge of what its names mean."""

import ast
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator
from functools import cache
from typing import Any, TypeVar, cast

Node = TypeVar("Node", bound=ast.AST)
Region = ast.AST | Iterable[ast.AST]

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
LOOPS = (ast.For, ast.AsyncFor, ast.While)
EXITS = (ast.Return, ast.Raise, ast.Break, ast.Continue)


_MOST_FOLLOWING = 20
_LOG = re.compile(
    r"(^|[._])(log(ger|ging|s)?|print\w*|p?print_exc|warn(ing)?s?|error|exception|critical|fatal|debug|info|echo|secho"
    r"|capture_(exc|mess)\w*|sentry\w*|statsd|metrics?|inc|incr|increment|stderr|stdout|traceback|span)($|[._])"
)


def parent(node: ast.AST) -> ast.AST | None:
    found: ast.AST | None = getattr(node, "parent", None)
    return found


def children(node: ast.AST) -> list[ast.AST]:
    """Without operators and contexts, which all trees share."""
    found: list[ast.AST] = []
    for name in _branches(cast(Any, type(node))):
        value = getattr(node, name)
        if type(value) is list:
            found += [item for item in value if isinstance(item, ast.AST)]
        elif isinstance(value, ast.AST):
            found.append(value)
    return found


@cache
def _branches(kind: Any) -> tuple[str, ...]:
    leaves = ("ctx", "op", "ops", "id", "attr", "arg", "kind", "type_comment")
    return () if issubclass(kind, ast.Constant) else tuple(name for name in kind._fields if name not in leaves)


def walk(region: Region, stop_at: tuple[type, ...] = DEFINITIONS) -> Iterator[ast.AST]:
    """Every node of a region in source order, without entering the definitions inside it."""
    pending = [region] if isinstance(region, ast.AST) else list(region)[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, stop_at):
            pending += children(node)[::-1]


def find(region: Region, kind: type[Node] | tuple[type[Node], ...]) -> list[Node]:
    return [node for node in walk(region) if isinstance(node, kind)]


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    """The nodes around this one, innermost first, as far as its function."""
    above = parent(node)
    while above is not None and not isinstance(above, DEFINITIONS):
        yield above
        above = parent(above)


def enclosing(node: ast.AST, kind: type[Node] | tuple[type[Node], ...]) -> Node | None:
    return next((above for above in ancestors(node) if isinstance(above, kind)), None)


def block_of(node: ast.AST) -> list[ast.stmt]:
    """The list of statements that holds this statement."""
    blocks = (getattr(parent(node), name, None) for name in ("body", "orelse", "finalbody"))
    line = start(node)
    return next((b for b in blocks if isinstance(b, list) and b and start(b[0]) <= line <= start(b[-1])), [])


def following(statement: ast.stmt | ast.ExceptHandler) -> list[ast.stmt]:
    """The statements that run after this one, up to the end of its function or of the loop around it."""
    found: list[ast.stmt] = []
    for node in (statement, *ancestors(statement)):
        if isinstance(node, LOOPS) and node is not statement:
            break
        if isinstance(node, ast.stmt):
            block = block_of(node)
            after = bisect_right(block, start(node), key=start)
            found += block[after : after + _MOST_FOLLOWING]
    return found


def holds(block: list[ast.stmt], node: ast.AST) -> bool:
    return bool(block) and start(block[0]) <= start(node) < (block[-1].end_lineno or 0, block[-1].end_col_offset or 0)


def handlers_around(call: ast.Call) -> list[ast.ExceptHandler]:
    attempts = (each for each in ancestors(call) if isinstance(each, ast.Try) and holds(each.body, call))
    return [handler for attempt in attempts for handler in attempt.handlers]


def start(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def always_exits(block: list[ast.stmt], exits: tuple[type, ...] = EXITS) -> bool:
    last = block[-1] if block else None
    if isinstance(last, ast.If):
        return always_exits(last.body, exits) and always_exits(last.orelse, exits)
    if isinstance(last, (ast.With, ast.AsyncWith)):
        return always_exits(last.body, exits)
    if isinstance(last, ast.Expr) and isinstance(last.value, ast.Call):
        return last_name(last.value) in ("exit", "_exit", "abort")
    return isinstance(last, exits)


def can_both_run(one: ast.AST, other: ast.AST) -> bool:
    """False for two nodes of one function that lie on different branches, or where the first one's branch leaves."""
    first, second = sorted((one, other), key=start)
    around_second = {second, *ancestors(second)}
    for node in (first, *ancestors(first)):
        if node in around_second:
            break
        above, block = parent(node), block_of(node) if isinstance(node, ast.stmt) else []
        if isinstance(node, (ast.match_case, ast.ExceptHandler)) and above in around_second:
            return not any(isinstance(n, type(node)) and parent(n) is above for n in around_second)
        if block and not holds(block, second):
            if isinstance(above, ast.If) and above in around_second:
                return False
            if not isinstance(above, (ast.Try, ast.With, ast.AsyncWith)) and always_exits(block):
                return False
    return True


def as_try(node: ast.AST) -> ast.Try | None:
    """A `try` itself, or `with suppress(...)` restated as one."""
    if isinstance(node, ast.With) and last_name(opener := node.items[0].context_expr) == "suppress":
        handlers = [ast.ExceptHandler(type=each, name=None, body=[]) for each in getattr(opener, "args", [])]
        return ast.Try(node.body, handlers, [], [])
    return cast(ast.Try, node) if isinstance(node, (ast.Try, ast.TryStar)) else None


def last_name(node: ast.AST | None) -> str:
    """`get` for `a.b.get`, `a.b.get(...)` and `get`."""
    if isinstance(node, ast.Call):
        node = node.func
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def dotted(node: ast.AST | None) -> str:
    """The names along a chain: `a.b.c` for `a.b(x)[0].c(y)`."""
    names = []
    while isinstance(node, (ast.Attribute, ast.Call, ast.Subscript, ast.Await)):
        if isinstance(node, ast.Attribute):
            names.append(node.attr)
        node = node.func if isinstance(node, ast.Call) else node.value
    return ".".join([node.id if isinstance(node, ast.Name) else "", *reversed(names)])


def quoted(call: ast.Call) -> str:
    """A call's name for a message, without its arguments, which may be secret."""
    wrapped = call.func.args[:1] if isinstance(call.func, ast.Call) else []
    return f"`{dotted(wrapped[0] if wrapped else call.func).lstrip('.').removeprefix('getattr.')}`"


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    for keyword in call.keywords:
        if keyword.arg == name:
            return keyword.value
    if position is not None and position < len(call.args):
        before = call.args[: position + 1]
        return None if any(isinstance(given, ast.Starred) for given in before) else before[-1]
    return None


def is_constant(node: object, value: object) -> bool:
    return isinstance(node, ast.Constant) and node.value is value


def with_await(value: ast.expr) -> ast.expr:
    """The `await` that applies to it, or else the expression itself."""
    return above if isinstance(above := parent(value), ast.Await) else value


def is_discarded(value: ast.expr) -> bool:
    return isinstance(parent(value), ast.Expr)


def is_log(call: ast.Call) -> bool:
    name = dotted(call.func).lower()
    return _LOG.search(name) is not None and not re.search(r"(^|[._])(handle|on|raise|mark|set|save)_", name)


def words(region: Region) -> str:
    """The names, numbers and strings of a region, in lower case, one to a line. Docstrings are left out."""
    found = []
    for node in walk(region):
        if isinstance(node, (ast.Name, ast.Attribute)):
            found.append(last_name(node))
        elif isinstance(node, ast.keyword):
            found.append(node.arg or "")
        elif isinstance(node, ast.Constant) and not isinstance(parent(node), ast.Expr):
            small = not isinstance(node.value, int) or node.value.bit_length() < 64
            found.append(str(node.value)[:300] if small else "")
    return "\n".join(found).lower()


def mentions(region: Region, pattern: str) -> bool:
    return re.search(pattern, words(region), re.MULTILINE) is not None

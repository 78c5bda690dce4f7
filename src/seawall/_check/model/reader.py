"""Reads the numbers, text and options in a call's arguments, wherever they were written."""

import ast
import math
import operator
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from http import HTTPStatus

from seawall._check.model.linker import Linker
from seawall._check.model.scopes import LexicalScope, binding_of, scope_of
from seawall._check.model.syntax import FUNCTIONS, Region, dotted, last_name, parent, receiver, walk, words
from seawall._check.model.values import UNKNOWN, Foreign, Instance

_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
}
_SECONDS = {"milliseconds": 0.001, "seconds": 1, "minutes": 60, "hours": 3600}
_MOST_DEPTH = 5
_MOST_ADDITIONS = 40
_MOST_KEYS = 100

Pairs = list[tuple[str | None, ast.expr]]
"""Keywords and their values; the keyword of a `**mapping` is None."""


@dataclass
class Options:
    """What a search for some options found."""

    given: list[tuple[str, ast.expr]] = field(default_factory=list)
    hidden: bool = False
    """Some arguments come from where reading cannot follow."""
    forwarded: bool = False
    """The function passes its own `**kwargs` on, so its callers decide."""
    visited: set[ast.expr] = field(default_factory=set)


class Reader(Linker):
    @cached_property
    def _additions(self) -> dict[LexicalScope, dict[str, Pairs]]:
        return {}

    def number(self, node: ast.expr | None, depth: int = 0) -> float | None:
        """The number, if the expression can be only one."""
        if node is None or depth > _MOST_DEPTH:
            return None
        found = {self._number(value, depth + 1) for value in self.values(node)}
        return found.pop() if len(found) == 1 else None

    def _number(self, value: object, depth: int) -> float | None:
        match value:
            case ast.Constant(value=int(number) | float(number)):
                return float(number) if abs(number) < 1e18 else math.inf
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return None if (inner := self.number(operand, depth)) is None else -inner
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _ARITHMETIC:
                one, other = self.number(left, depth), self.number(right, depth)
                return None if one is None or other is None else _ARITHMETIC[type(op)](one, other)
            case Foreign(path="math.inf") | Foreign(path="float()", calls=[ast.Call(args=[ast.Constant("inf")])]):
                return math.inf
            case Foreign(path="datetime.timedelta()", calls=[ast.Call(args=[], keywords=[keyword])]):
                amount = self.number(keyword.value, depth)
                return amount * _SECONDS[keyword.arg] if amount and keyword.arg in _SECONDS else None
            case Foreign(path=path) if status := re.search(r"(?:HTTPStatus\.|codes\.|status\.HTTP_)(\w+)$", path):
                return _status(status[1])
        return None

    def numbers(self, region: Region) -> set[float]:
        """Every number in a region, and in the collections that it names."""
        nodes = (node for node in walk(region) if isinstance(node, (ast.Constant, ast.Name, ast.Attribute)))
        return {n for node in nodes for item in self.elements(node) if (n := self.number(item)) is not None}

    def elements(self, node: ast.expr, depth: int = 0) -> list[ast.expr]:
        """The members of a collection, or the expression itself."""
        found: list[ast.expr] = []
        for value in self.values(node) if depth < 2 else ():
            if isinstance(value, (ast.Tuple, ast.List, ast.Set)):
                found += [each for item in value.elts[:50] for each in self.elements(item, depth + 1)]
            elif isinstance(value, Foreign) and value.path in ("frozenset()", "set()") and value.calls:
                found += [each for item in value.calls[0].args for each in self.elements(item, depth + 1)]
        return found or [node]

    def is_only(self, node: ast.expr | None, constant: object) -> bool:
        return node is not None and all(isinstance(v, ast.Constant) and v.value is constant for v in self.values(node))

    def strings(self, node: ast.expr | None) -> list[str]:
        values = self.values(node) if node else ()
        return [value.value for value in values if isinstance(value, ast.Constant) and isinstance(value.value, str)]

    def text(self, node: ast.expr | None, depth: int = 0) -> str:
        """A string as far as it is known. Each unknown part is `{its name}`."""
        if node is None:
            return ""
        match self.values(node) if depth < _MOST_DEPTH else ():
            case [ast.Constant(value=str(text))]:
                return text[:300]
            case [ast.JoinedStr(values=parts)]:
                return "".join(self.text(part, depth + 1) for part in parts[:8])
            case [ast.FormattedValue(value=inner) | ast.List(elts=[inner, *_]) | ast.BinOp(left=inner, op=ast.Mod())]:
                return self.text(inner, depth + 1)
            case [ast.BinOp(left=left, right=right)]:
                return self.text(left, depth + 1) + self.text(right, depth + 1)
            case [Foreign(path="urllib.parse.urljoin()" | "urllib.request.Request()", calls=[ast.Call(args=[a, *_])])]:
                return self.text(a, depth + 1)
        if isinstance(node, ast.Call) and last_name(node) == "format":
            return self.text(receiver(node), depth + 1)
        key = node.slice if isinstance(node, ast.Subscript) else None
        return "{" + (str(key.value) if isinstance(key, ast.Constant) else last_name(node)) + "}"

    def type_names(self, node: ast.expr | None) -> list[str]:
        """The exception types in `except ...`: a library's by its full name, the project's by its own."""
        if node is None:
            return ["BaseException"]
        names = []
        for item in self.elements(node):
            paths = [value.path.removesuffix("()") for value in self.foreign(item)]
            names += paths or [last_name(item) if any(isinstance(v, LexicalScope) for v in self.values(item)) else "?"]
        return names

    def class_names(self, node: ast.expr) -> list[str]:
        """The project's classes that this is, is an object of, or inherits from."""
        classes = (each.of if isinstance(each, Instance) else each for each in self.values(node))
        lineages = (self.lineage(each) for each in classes if isinstance(each, LexicalScope))
        return [base.name for lineage in lineages for base in lineage if isinstance(base, LexicalScope)]

    def behind(self, region: Region, depth: int = 3) -> str:
        """The words of a region, and of the assignments and functions that its names stand for."""
        found, seen = [], set()
        layer: list[ast.AST] = [region] if isinstance(region, ast.AST) else list(region)
        for _ in range(depth + 1):
            found.append(words(layer))
            origins = (origin for node in walk(layer) for origin in self._origins(node))
            layer = [origin for origin in dict.fromkeys(origins) if origin not in seen][:60]
            seen.update(layer)
        return "\n".join(found)

    def _origins(self, node: ast.AST) -> Iterator[ast.AST]:
        if isinstance(node, ast.Name):
            yield from (binding.value for binding in self.bindings(node) if binding.value)
            for binding in scope_of(node).bindings.get(node.id, [])[:12]:
                if isinstance(above := parent(binding.at), ast.AugAssign):
                    yield above.value
        if isinstance(node, (ast.Name, ast.Attribute)):
            for value in self.values(node):
                if isinstance(value, LexicalScope) and value.is_function:
                    yield from value.node.body
                elif isinstance(value, Foreign):
                    yield from value.calls
                elif isinstance(value, ast.expr):
                    yield value

    def options(self, call: ast.Call, names: Collection[str], holders: Collection[str] = ()) -> Options:
        """Look for keywords of a call, also inside `**mappings` and the arguments named as `holders`."""
        found = Options()
        self._in_call(call, names, holders, found, 0)
        return found

    def option(self, call: ast.Call, name: str) -> ast.expr | None:
        return next((value for _, value in self.options(call, [name]).given), None)

    def _in_call(self, call: ast.Call, names: Collection[str], holders: Collection[str], to: Options, at: int) -> None:
        pairs = [(keyword.arg, keyword.value) for keyword in call.keywords]
        pairs += [(None, each) for each in call.args if "*" in holders or (at and last_name(call) == "dict")]
        self._in_pairs(pairs, names, holders, to, at)

    def _in_pairs(
        self,
        pairs: Pairs,
        names: Collection[str],
        holders: Collection[str],
        to: Options,
        at: int,
    ) -> None:
        for key, value in pairs:
            if key is not None and key in names:
                to.given.append((key, value))
            elif key is None or key in holders:
                self._in_mapping(value, names, holders, to, at + 1)

    def _in_mapping(
        self, node: ast.expr, names: Collection[str], holders: Collection[str], to: Options, at: int
    ) -> None:
        if node in to.visited:
            return
        to.visited.add(node)
        if at > _MOST_DEPTH:
            to.hidden = True
            return
        self._in_pairs(self._added_to(node), names, holders, to, at)
        function = scope_of(node).node
        if isinstance(function, FUNCTIONS) and function.args.kwarg and dotted(node) == function.args.kwarg.arg:
            to.forwarded = True
            return
        for value in self.values(node):
            if isinstance(value, ast.Dict):
                keys = [self.text(key) if key else None for key in value.keys[:_MOST_KEYS]]
                to.hidden |= len(value.keys) > _MOST_KEYS or any(key and key.startswith("{") for key in keys)
                self._in_pairs(list(zip(keys, value.values, strict=False)), names, holders, to, at)
                self._in_pairs(self._added_where_made(value), names, holders, to, at)
            elif (
                isinstance(value, Foreign)
                and value.calls
                and re.search(r"(^dict|\.[A-Z]\w+|\.from_url)\(\)$", value.path)
            ):
                self._in_call(value.calls[-1], names, holders, to, at)
                self._in_pairs(self._added_where_made(value.calls[-1]), names, holders, to, at)
            elif value is UNKNOWN or isinstance(value, (Foreign, Instance, ast.DictComp, ast.BinOp)):
                to.hidden = True

    def _added_where_made(self, literal: ast.expr) -> Pairs:
        match parent(literal):
            case ast.Assign(targets=[target]) | ast.AnnAssign(target=target):
                return self._added_to(target)
        return []

    def _added_to(self, mapping: ast.expr) -> Pairs:
        """What its function puts into a mapping with `[key] =`, `setdefault` and `update`."""
        if not isinstance(mapping, (ast.Name, ast.Attribute)):
            return []
        scope = scope_of(mapping)
        if scope not in self._additions:
            self._additions[scope] = self._additions_in(scope)
        return self._additions[scope].get(dotted(mapping), [])[:_MOST_ADDITIONS]

    def _additions_in(self, scope: LexicalScope) -> dict[str, Pairs]:
        found: dict[str, Pairs] = defaultdict(list)
        for store in scope.stores:
            if isinstance(store, ast.Subscript):
                found[dotted(store.value)].append((self.text(store.slice), binding_of(store).value or store))
        for call in scope.calls:
            if last_name(call) == "setdefault" and len(call.args) == 2:
                found[dotted(receiver(call))].append((self.text(call.args[0]), call.args[1]))
            elif last_name(call) == "update":
                found[dotted(receiver(call))] += [(keyword.arg, keyword.value) for keyword in call.keywords]
                found[dotted(receiver(call))] += [
                    (None, each) for each in call.args if dotted(each) != dotted(receiver(call))
                ]
        return found


def _status(name: str) -> float | None:
    if name[:3].isdigit():
        return float(name[:3])
    return float(HTTPStatus[name.upper()]) if name.upper() in HTTPStatus.__members__ else None

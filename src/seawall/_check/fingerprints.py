"""What identifies a finding whatever its line, layout and wording.

Teams keep these in their baselines. A change to any fingerprint needs a new version of that file.
"""

import ast
import hashlib
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import FUNCTIONS, dotted, find, last_name, parent
from seawall._check.rules.contract import Line, RuleVerdict

DIGITS = 20
_ADDED_BY_FIXES = ("uniform", "wait_random", "wait_random_exponential", "random_jitter", "ClientTimeout")
_MOST_ALIKE = 5


@dataclass(frozen=True)
class Site:
    """A finding as `--diff` compares it with those of another commit. Unlike a fingerprint, it is never stored."""

    level: str
    path: str
    owner: str
    names: str
    code: int
    """A hash of the code, without its layout and comments."""
    callee: str
    """For a call, what it calls and the names in its first argument."""
    dependency: str


class Fingerprints:
    def __init__(self, home: Path) -> None:
        self._home = home
        self._seen: Counter[str] = Counter()

    def site(self, verdict: RuleVerdict) -> Site:
        at = verdict.at
        parts = [] if isinstance(at, Line) else at.body if isinstance(at, FUNCTIONS) else [at]
        code = hash(tuple(map(ast.dump, parts)) or verdict.message)
        path, owner, names = self._identity(at)
        callee = " ".join([dotted(at), *map(_shape, at.args[:1])]) if isinstance(at, ast.Call) else names
        return Site(verdict.level, path, owner, names, code, callee, verdict.dependency)

    def _identity(self, at: ast.AST | Line) -> tuple[str, str, str]:
        if isinstance(at, Line):
            path, owner, shape = at.path, at.container, ""
        else:
            path, owner, shape = scope_of(at).source.path, _owner(at), _shape(at)
        return Path(os.path.relpath(path, self._home)).as_posix(), owner, shape

    def next(self, rule: str, verdict: RuleVerdict) -> str:
        """Findings that look alike are numbered, so ask once for each, in the order of their file."""
        kind = rule if verdict.level == "defect" else f"{rule} review"  # Or a review could take a defect's number.
        identity = "\n".join([kind, *self._identity(verdict.at)])
        self._seen[identity] += 1
        return _digest(identity, self._seen[identity])

    def former(self, rule: str, verdict: RuleVerdict) -> Iterator[str]:
        """Those that this defect may have had: before `--fix` changed its line, or where it was reported earlier."""
        if isinstance(verdict.at, Line) or verdict.level != "defect":
            return
        for at in (verdict.at, *verdict.formerly):
            path, owner, shape = self._identity(at)
            names = Counter(shape.split()) - Counter(_added_by_fixes(at))
            for each in dict.fromkeys([shape, " ".join(sorted(names.elements()))]):
                if at is not verdict.at or each != shape:
                    identity = "\n".join([rule, path, owner, each])
                    yield from (_digest(identity, number) for number in range(1, _MOST_ALIKE + 1))


def _digest(identity: str, number: int) -> str:
    return hashlib.sha256(f"{identity}\n{number}".encode(errors="replace")).hexdigest()[:DIGITS]


def _added_by_fixes(node: ast.AST) -> list[str]:
    added = [each for each in find(node, (ast.Name, ast.Attribute)) if last_name(each) in _ADDED_BY_FIXES]
    return [name for each in added for name in _shape(each).split()]


def _owner(node: ast.AST) -> str:
    """The function or class that holds the node, or that it decorates."""
    name, above = scope_of(node).qualified_name, parent(node)
    return f"{name}.{getattr(above, 'name', '')}" if node in getattr(above, "decorator_list", ()) else name


def _shape(node: ast.AST) -> str:
    """The names in it, or in a loop's header. Literals are left out, since they may be secret."""
    if isinstance(node, FUNCTIONS):
        return node.name
    header = getattr(node, "test", None) or getattr(node, "iter", None) or node
    return " ".join(sorted(last_name(each) for each in ast.walk(header) if isinstance(each, (ast.Name, ast.Attribute))))

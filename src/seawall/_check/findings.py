"""Turns the rules' verdicts into findings: located and quoted, less those accepted, with reviews summed up."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from textwrap import dedent
from typing import Literal

from seawall._check.causes import Causes
from seawall._check.fingerprints import Fingerprints
from seawall._check.masking import masked
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import ancestors, parent
from seawall._check.reading.sources import Text
from seawall._check.result import Finding, shown
from seawall._check.rules.contract import GRAVEST_FIRST, Line, Rule, Verdict
from seawall._check.stack import Stack
from seawall._check.suppressions import Suppressions

_MOST_LINES, _MOST_COLUMNS = 6, 200


@dataclass(frozen=True)
class _Place:
    path: Path
    line: int
    column: int
    first: int
    """With `last`, the lines on which a comment counts for it."""
    last: int


class Findings:
    def __init__(
        self,
        texts: dict[Path, Text],
        comments: Suppressions,
        stack: Stack,
        home: Path,
        baseline: Collection[str],
        causes: Causes,
    ) -> None:
        self._causes = causes
        self._texts = texts
        self._comments = comments
        self._stack = stack
        self._fingerprints = Fingerprints(home)
        self._baseline = baseline
        self.ignored: Counter[str] = Counter()
        self.in_baseline: Counter[str] = Counter()

    def of(self, rule: Rule, verdicts: Iterable[Verdict]) -> list[Finding]:
        placed = _gravest_at_each_place(verdicts)
        ignored = {at for at, _ in placed if self._comments.cover(rule.name, at.path, at.first, at.last)}
        # A reason for having no breaker is about the dependency, so it is given once.
        excused = {verdict.dependency for place, verdict in placed if place in ignored and rule.name == "breaker"}
        groups: dict[object, list[Finding]] = {}
        for place, verdict in placed:
            if place in ignored or verdict.dependency in excused:
                self.ignored[rule.name] += 1
            elif (finding := self._finding(rule, verdict, place)).fingerprint in self._baseline:
                self.in_baseline[rule.name] += 1
            else:
                key = (verdict.dependency, verdict.message) if verdict.level == "review" else place
                groups.setdefault(key, []).append(finding)
        return [_summed_up(group) for group in groups.values()]

    def _finding(self, rule: Rule, verdict: Verdict, place: _Place) -> Finding:
        end = getattr(verdict.at, "end_lineno", place.last)
        lines = self._texts[place.path].lines[place.line - 1 : min(end, place.line + _MOST_LINES - 1)]
        level: Literal["defect", "review"] = "defect" if verdict.level == "defect" else "review"
        return Finding(
            rule=rule.name,
            level=level,
            path=shown(place.path),
            line=place.line,
            column=place.column,
            message=verdict.message,
            dependency=verdict.dependency,
            code=dedent("\n".join(masked(line[: 10 * _MOST_COLUMNS])[:_MOST_COLUMNS] for line in lines)),
            why=rule.why,
            fix=self._stack.advice(rule.name, rule.fix),
            fingerprint=self._fingerprints.next(rule.name, verdict),
            cause=self._causes.cause(verdict),
            context=self._causes.context(verdict),
            effect=self._causes.effect(verdict),
        )


def _summed_up(group: list[Finding]) -> Finding:
    _, *others = dict.fromkeys(f"{each.path}:{each.line}" for each in group)
    return replace(group[0], also_at=tuple(others))


def _gravest_at_each_place(verdicts: Iterable[Verdict]) -> list[tuple[_Place, Verdict]]:
    """In the order of the files, without the passes."""
    gravest: dict[tuple[Path, int, int], tuple[_Place, Verdict]] = {}
    for verdict in sorted(verdicts, key=lambda each: GRAVEST_FIRST.index(each.level)):
        if verdict.level != "pass":
            place = _place(verdict.at)
            gravest.setdefault((place.path, place.line, place.column), (place, verdict))
    return [gravest[key] for key in sorted(gravest)]


def _place(at: ast.AST | Line) -> _Place:
    if isinstance(at, Line):
        return _Place(at.path, at.number, 1, at.number - 1, at.number + 1)
    line = getattr(at, "lineno", 1)
    statement = next((node for node in (at, *ancestors(at)) if isinstance(node, ast.stmt)), at)
    first, last = getattr(statement, "lineno", line), getattr(statement, "end_lineno", line)
    if body := getattr(statement, "body", None):  # Only the header of a loop, `with` or function.
        last = max(line, getattr(at, "end_lineno", line) if at is not statement else min(line + 5, body[0].lineno - 1))
    decorated = statement if hasattr(statement, "decorator_list") else parent(statement)
    decorators = getattr(decorated, "decorator_list", [])
    if decorators and (decorated is statement or statement in decorators):
        first = decorators[0].lineno
    return _Place(scope_of(at).source.path, line, getattr(at, "col_offset", 0) + 1, first, last)

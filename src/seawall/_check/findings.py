"""Turns the rules' verdicts into findings: located and quoted, less those accepted."""

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from seawall._check.causes import Causes
from seawall._check.changes import already_there
from seawall._check.fingerprints import Fingerprints, Site
from seawall._check.fixes import safe_edits
from seawall._check.fixes.sketches import sketch
from seawall._check.fixes.writing import Project
from seawall._check.masking import masked
from seawall._check.model.scopes import scope_of
from seawall._check.model.syntax import ancestors, parent
from seawall._check.quoting import hunks, outdented, quote
from seawall._check.reading.sources import Text
from seawall._check.result import Finding, Patch, shown
from seawall._check.rules.contract import GRAVEST_FIRST, Line, Rule, RuleVerdict
from seawall._check.stack import Stack
from seawall._check.suppressions import Suppressions

_MOST_LINES = 6


@dataclass(frozen=True)
class _Place:
    path: Path
    line: int
    column: int
    first: int
    """With `last`, the lines on which a comment counts for it."""
    last: int


@dataclass(frozen=True)
class Accepted:
    """The findings that were there before, and are not reported again."""

    baseline: Collection[str] = ()
    """Their fingerprints."""
    earlier: Mapping[str, Sequence[Site]] | None = None
    """Under `--diff`, each rule's findings in the earlier commit."""


class Findings:
    def __init__(
        self, project: Project, texts: dict[Path, Text], comments: Suppressions, stack: Stack, home: Path
    ) -> None:
        self._project = project
        self._causes = Causes(project.code, home)
        self._home = home
        self._texts = texts
        self._comments = comments
        self._stack = stack
        self._fingerprints = Fingerprints(home)
        self.ignored: Counter[str] = Counter()
        self.in_baseline: Counter[str] = Counter()
        self.patches: dict[Path, Patch] = {}

    def sites(self, rule: Rule, verdicts: Iterable[RuleVerdict]) -> list[Site]:
        return [self._fingerprints.site(verdict) for _, verdict in self._not_ignored(rule, verdicts)]

    def of(self, rule: Rule, verdicts: list[RuleVerdict], accepted: Accepted) -> list[Finding]:
        placed = self._not_ignored(rule, verdicts)
        old: set[int] = set()
        if accepted.earlier is not None:
            sites = [self._fingerprints.site(verdict) for _, verdict in placed]
            old = already_there(sites, accepted.earlier.get(rule.name, ()), self._home)
        defects: dict[object, list[RuleVerdict]] = {}
        for verdict in (each for each in verdicts if each.level == "defect"):
            defects.setdefault(verdict.at, []).append(verdict)
        fingerprints = [self._fingerprints.next(rule.name, verdict) for _, verdict in placed]
        unused = set(accepted.baseline).difference(fingerprints)
        found = []
        for number, ((place, verdict), fingerprint) in enumerate(zip(placed, fingerprints, strict=True)):
            if fingerprint in accepted.baseline or number in old or self._takes_entry(rule, verdict, unused):
                self.in_baseline[rule.name] += 1
                continue
            finding = self._finding(rule, verdict, place, fingerprint)
            if verdict.level == "defect":
                finding = self._with_fix(finding, defects[verdict.at], self._texts[place.path])
            found.append(finding)
        return found

    def _takes_entry(self, rule: Rule, verdict: RuleVerdict, unused: set[str]) -> bool:
        """Whether the baseline has it under a former fingerprint. An entry accepts one defect, and is then removed."""
        entry = next(filter(unused.__contains__, self._fingerprints.former(rule.name, verdict)), "") if unused else ""
        unused.discard(entry)
        return bool(entry)

    def _not_ignored(self, rule: Rule, verdicts: Iterable[RuleVerdict]) -> list[tuple[_Place, RuleVerdict]]:
        placed = _gravest_at_each_place(verdicts)
        ignored = {at for at, _ in placed if self._comments.cover(rule.name, at.path, at.first, at.last)}
        # A reason for having no breaker is about the dependency, so it is given once.
        excused = {verdict.dependency for place, verdict in placed if place in ignored and rule.name == "breaker"}
        kept = [(at, verdict) for at, verdict in placed if at not in ignored and verdict.dependency not in excused]
        self.ignored[rule.name] = len(placed) - len(kept)
        return kept

    def _finding(self, rule: Rule, verdict: RuleVerdict, place: _Place, fingerprint: str) -> Finding:
        end = getattr(verdict.at, "end_lineno", place.last)
        level: Literal["defect", "review"] = "defect" if verdict.level == "defect" else "review"
        return Finding(
            rule=rule.name,
            level=level,
            path=shown(place.path),
            line=place.line,
            column=place.column,
            message=masked(verdict.message),
            dependency=masked(verdict.dependency),
            code=quote(self._texts[place.path], place.line, min(end, place.line + _MOST_LINES - 1)),
            why=rule.why,
            fix=self._stack.advice(rule.name, rule.fix),
            fingerprint=fingerprint,
            cause=self._causes.cause(verdict),
            context=self._causes.context(verdict),
            effect=self._causes.effect(verdict),
        )

    def _with_fix(self, finding: Finding, verdicts: list[RuleVerdict], file: Text) -> Finding:
        """`verdicts` are all those of its place: one call may have several handlers that hide its failure."""
        if edits := safe_edits(finding.rule, verdicts, self._project):
            patch = self.patches.setdefault(file.path, Patch(file))
            patch.edits += edits
            patch.defects += 1
        shown_edits = [each for each in edits if not each.text.startswith(("import ", "from "))]
        changes = hunks(file, shown_edits or sketch(finding.rule, verdicts[0], self._project, file))
        lines = outdented([line for _, hunk in changes for line in hunk])
        return replace(finding, suggestion="\n".join(lines), fixable=bool(edits))


def _gravest_at_each_place(verdicts: Iterable[RuleVerdict]) -> list[tuple[_Place, RuleVerdict]]:
    """In the order of the files, without the passes."""
    gravest: dict[tuple[Path, int, int], tuple[_Place, RuleVerdict]] = {}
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

"""What a run found, as plain data for the reports."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from seawall._check.edits import Edit
from seawall._check.reading.sources import Text

Status = Literal["pass", "fail", "needs review", "not applicable"]
Context = Literal["request", "task", "unknown", "script"]
"""Who waits for the code: a request, a task or consumer, nobody that was seen, or a person who ran a tool."""
Effect = Literal["payment", "write", "none"]
"""What the code does to others. "none" is a read, or a call whose effect cannot be seen."""


def shown(path: Path) -> str:
    return Path(os.path.relpath(path)).as_posix()


@dataclass(frozen=True)
class SharedCause:
    """The wrapper, client or task that several findings share, and at which one change may mend them all."""

    key: str
    """The same for all that share it, whatever their rule, and wherever its lines move."""
    label: str
    path: str
    line: int


@dataclass(frozen=True)
class Finding:
    rule: str
    level: Literal["defect", "review"]
    path: str
    line: int
    column: int
    message: str
    dependency: str
    code: str
    why: str
    fix: str
    fingerprint: str
    """The same wherever in its function the line moves."""
    cause: SharedCause
    """A finding that shares nothing with others has its own function as its cause."""
    context: Context
    effect: Effect
    suggestion: str = ""
    """For a defect, the fix on its own lines, which start with `-`, `+` or a space."""
    fixable: bool = False
    """Whether `--fix` makes that change."""
    also_at: tuple[str, ...] = ()
    """Where a report sums reviews up, the other places for which this one stands."""


def summed_up(findings: Iterable[Finding]) -> list[Finding]:
    """The reviews that say the same of one dependency become one."""
    alike: dict[object, list[Finding]] = {}
    for number, each in enumerate(findings):
        key = (each.rule, each.dependency, each.message) if each.level == "review" else number
        alike.setdefault(key, []).append(each)
    places = (tuple(dict.fromkeys(f"{each.path}:{each.line}" for each in group)) for group in alike.values())
    return [replace(group[0], also_at=at[1:]) for group, at in zip(alike.values(), places, strict=True)]


@dataclass(frozen=True)
class Check:
    number: int
    name: str
    status: Status
    rules: list[str]
    defects: int
    reviews: int
    accepted: int
    """Findings that a comment or the baseline accepts."""


@dataclass(frozen=True)
class DependencyRow:
    name: str
    kind: str
    calls: int
    timeout: str
    retry: str
    breaker: str
    fallback: str


@dataclass(frozen=True)
class Question:
    topic: str
    question: str
    about: list[str]


@dataclass(frozen=True)
class Skipped:
    path: str
    reason: str


@dataclass
class Patch:
    """What `--fix` would change in one file. It holds the file's secrets, so no report prints it as it is."""

    file: Text
    edits: list[Edit] = field(default_factory=list)
    defects: int = 0


@dataclass
class Result:
    findings: list[Finding] = field(default_factory=list)
    checklist: list[Check] = field(default_factory=list)
    dependencies: list[DependencyRow] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    files: int = 0
    patches: list[Patch] = field(default_factory=list)

    @property
    def defects(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "defect"]

    @property
    def passes(self) -> bool:
        """Whether code was read, and every check that applies to it passed."""
        statuses = {check.status for check in self.checklist}
        return self.files > 0 and not self.skipped and statuses <= {"pass", "not applicable"}

"""What a run found, as plain data for the reports."""

from dataclasses import dataclass, field
from typing import Literal

Status = Literal["pass", "fail", "needs review", "not applicable"]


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
    also_at: tuple[str, ...] = ()
    """The other places for which a review stands."""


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
class Dependency:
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
class Result:
    findings: list[Finding] = field(default_factory=list)
    checklist: list[Check] = field(default_factory=list)
    dependencies: list[Dependency] = field(default_factory=list)
    questions: list[Question] = field(default_factory=list)
    skipped: list[Skipped] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    files: int = 0

    @property
    def defects(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == "defect"]

"""What every rule is: an explanation, two examples, and a function from the code base to verdicts."""

import ast
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from textwrap import dedent
from typing import Literal

from seawall._check.model.codebase import Codebase
from seawall._check.model.outbound import Reach
from seawall._check.model.retry import FoundRetry

Level = Literal["pass", "review", "defect"]
GRAVEST_FIRST: tuple[Level, ...] = ("defect", "review", "pass")


@dataclass(frozen=True)
class Line:
    """A place in a manifest."""

    path: Path
    number: int
    container: str


@dataclass(frozen=True)
class RuleVerdict:
    """A rule gives one for each place where it applies, so that a pass is told from "not applicable"."""

    level: Level
    at: ast.AST | Line
    message: str = ""
    dependency: str = ""
    """Reviews with the same dependency and message are reported once."""
    about: Reach | None = None
    """The outbound call that is judged, from which the finding's effect and root cause are worked out."""
    cause: ast.AST | None = None
    """The root cause, where the rule knows better: a function's definition, or the call that makes a client."""
    handler: ast.ExceptHandler | None = None
    """The `except` that hides the failure, which a fix or a sketch changes."""
    fix_at: ast.AST | None = None
    """What a sketch changes, where that is neither the finding's place nor its handler."""
    formerly: Sequence[ast.AST] = field(default=(), compare=False)
    """The other places at which a baseline may have accepted this defect."""


def about_retry(retry: FoundRetry, verdict: RuleVerdict) -> RuleVerdict:
    """Only what is surely a retry can be a defective one."""
    if verdict.level != "defect" or not retry.doubt:
        return verdict
    return replace(verdict, level="review", message=f"{verdict.message.removesuffix('.')}, but {retry.doubt}.")


Judge = Callable[[Codebase], Iterable[RuleVerdict]]


@dataclass(frozen=True)
class Rule:
    name: str
    check: str
    section: str
    why: str
    fix: str
    bad: str
    good: str
    judge: Judge


def rule(name: str, *, check: str, section: str, why: str, fix: str, bad: str, good: str) -> Callable[[Judge], Rule]:
    return lambda judge: Rule(name, check, section, why, fix, dedent(bad).strip(), dedent(good).strip(), judge)

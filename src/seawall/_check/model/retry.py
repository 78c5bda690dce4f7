"""One description for every kind of retry, so that the rules need not know how it was written."""

import ast
import re
from dataclasses import dataclass, field
from typing import Literal

from seawall._check.model.libraries import is_one_of

Pause = Literal["none", "fixed", "growing", "jittered", "unknown"]

JITTER = r"random|jitter|uniform|randint|randrange"
NOT_YET = (
    r"NotFound|NoResult|DoesNotExist|Lock|InProgress|Pending|NotReady|Stale|Dedup|Duplicate|InUse|Conflict|Exists|Yet"
)
"""Errors after which going round again is waiting one's turn, not retrying a failure."""
STATUS = r"status|^code$|^ok$|is_success|is_error"


@dataclass(frozen=True)
class Obstacle:
    """Why none of the errors that a retry names can reach it."""

    reason: str
    handler: ast.ExceptHandler | None = None


@dataclass(eq=False)
class FoundRetry:
    at: ast.AST
    tool: str
    body: list[ast.AST] = field(default_factory=list)
    """What runs again."""
    bounded: bool | None = True
    """None where what ends it cannot be seen."""
    attempts: float | None = None
    pause: Pause = "unknown"
    catches: list[str] = field(default_factory=list)
    """The exception types after which it tries again."""
    selective: bool = False
    """Some test of the error stands between catching it and trying again."""
    statuses: set[float] = field(default_factory=set)
    """The HTTP statuses that it names for a retry; 400 stands for "any but success"."""
    has_budget: bool = False
    resends_posts: bool = False
    clients: list[ast.Call] = field(default_factory=list)
    """The clients inside which it sits."""
    handlers: list[ast.ExceptHandler] = field(default_factory=list)
    use: ast.expr | None = None
    """For a retry inside one of the project's decorators, the use of that decorator."""
    declared_in: ast.AST | None = None
    """The base class from which a task has it."""
    reconnects: bool = False
    """It keeps a worker connected, so it is right to go on for ever and after any error."""
    reads_result: bool = False
    """It goes round on a false result, so a failure that is caught further down still counts."""
    is_default: bool = False
    """Nobody asked for it: the task queue retries every task."""
    doubt: str = ""
    """Why it may be no retry of a remote call at all."""
    obstacle: Obstacle | None = None

    @property
    def is_queued(self) -> bool:
        """Whether a task queue makes the next attempt, and so only when a worker runs the function."""
        return self.tool in ("Celery", "Dramatiq", "Temporal", "the task queue")

    @property
    def is_local(self) -> bool:
        """Whether it retries only errors that no other process causes, such as a locked file."""
        return bool(self.catches) and all(is_one_of("local_errors", name) for name in self.catches)

    @property
    def waits_its_turn(self) -> bool:
        return bool(self.catches) and all(re.search(NOT_YET, name) for name in self.catches)

    def describe(self) -> str:
        bound = {True: "limited", False: "no limit", None: "limit not visible"}[self.bounded]
        limit = f"{self.attempts:g} attempts" if self.attempts else bound
        wait = {"none": "no wait", "unknown": "wait not visible"}.get(self.pause, f"{self.pause} wait")
        return f"{self.tool}, {limit}, {wait}"

"""What only the analysis can say of a finding: its root cause, who waits for its code, and what that code does."""

import ast
import os
from functools import cached_property
from pathlib import Path

from seawall._check.model.codebase import Codebase
from seawall._check.model.entries import is_task
from seawall._check.model.outbound import Reach
from seawall._check.model.retry import FoundRetry
from seawall._check.model.scopes import LexicalScope, defined_by, owner_of, scope_of
from seawall._check.model.syntax import DEFINITIONS, dotted, enclosing, find, receiver
from seawall._check.result import Context, Effect, SharedCause, shown
from seawall._check.rules.contract import Line, RuleVerdict


class Causes:
    def __init__(self, code: Codebase, home: Path) -> None:
        self._code = code
        self._home = home

    def context(self, verdict: RuleVerdict) -> Context:
        """A client that is made at start-up is on the path of whatever uses it."""
        if isinstance(verdict.at, Line):
            return "request"
        retry = self._retries.get(verdict.at)
        uses = [reach.site for reach in self._reaches(verdict)]
        found = {self._code.contexts.of(node) for node in (verdict.at, *uses, *(retry.body[:1] if retry else ()))}
        order: tuple[Context, ...] = ("request", "task", "script", "unknown")
        return next(context for context in order if context in found)

    def effect(self, verdict: RuleVerdict) -> Effect:
        reaches, outbounds = self._reaches(verdict), self._code.outbounds
        if any(map(outbounds.is_payment, reaches)):
            return "payment"
        return "write" if any(map(outbounds.is_write, reaches)) else "none"

    def cause(self, verdict: RuleVerdict) -> SharedCause:
        at = verdict.at
        if isinstance(at, Line):
            return SharedCause(self._key(at.path, at.container), at.container, shown(at.path), at.number)
        inherited = self._retries[at].declared_in if at in self._retries else None
        shared = verdict.cause or inherited or self._task_of(verdict) or owner_of(at).node
        if isinstance(shared, (*DEFINITIONS, ast.Module)):
            scope = defined_by(shared)
            name, label = scope.qualified_name, _label_of(scope)
        else:
            scope, statement = scope_of(shared), enclosing(shared, (ast.Assign, ast.AnnAssign))
            variable = dotted(
                statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", None)
            )
            name = f"{scope.qualified_name}:{variable}:{dotted(shared)}"
            label = f"`{variable}`, made by `{dotted(shared)}`" if variable else f"`{dotted(shared)}`"
        path = scope.source.path
        return SharedCause(
            self._key(path, name), label, shown(path), getattr(shared, "lineno", getattr(at, "lineno", 1))
        )

    def _key(self, path: Path, name: str) -> str:
        return f"{Path(os.path.relpath(path, self._home)).as_posix()}:{name}"

    def _task_of(self, verdict: RuleVerdict) -> ast.AST | None:
        """The task that a finding's call sends, if it sends one."""
        for reach in self._reaches(verdict)[:1] if verdict.at not in self._retries else ():
            if reach.outbound.publishes:
                sent = receiver(reach.outbound.call)
                given: list[ast.expr] = []
                while isinstance(sent, ast.Call):  # As in `task.s(1).set(queue="a")` and `request.task(task)`.
                    given, sent = sent.args[:1], receiver(sent)
                functions = (function for each in (sent, *given) for function in self._code.reader.functions(each))
                return next((each.node for each in functions if is_task(each)), None)
        return None

    @cached_property
    def _retries(self) -> dict[ast.AST, FoundRetry]:
        return {retry.at: retry for retry in self._code.retries}

    def _reaches(self, verdict: RuleVerdict) -> list[Reach]:
        """The outbound calls that a finding is about."""
        code, at = self._code, verdict.at
        if verdict.about or isinstance(at, Line):
            return [verdict.about] if verdict.about else []
        if at in self._retries:
            return code.retries[self._retries[at]]
        if isinstance(at, ast.Call) and at in code.uses:
            return [Reach(use.call, use) for use in code.uses[at]]
        region = at.body if isinstance(at, DEFINITIONS) else at
        calls = [at] if isinstance(at, ast.Call) else find(region, ast.Call)
        return [reach for call in calls for reach in code.outbounds.through(call)]


def _label_of(scope: LexicalScope) -> str:
    if scope.outer is None:
        return scope.source.path.name
    return f"the task `{scope.qualified_name}`" if is_task(scope) else f"`{scope.qualified_name}`"

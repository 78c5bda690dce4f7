"""Who waits for each function: a request, a queue of work, or a person at a terminal."""

import ast
import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from seawall._check.model.calls import CallGraph
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of
from seawall._check.model.syntax import ancestors, mentions
from seawall._check.result import Context

_TOOL_FOLDERS = (
    r"scripts?|bin|cli|commands|docs?|examples?|dev|dev[-_]?(tools|scripts|env)|ci|cdk|benchmarks?|hack|packaging"
    r"|tooling|codegen|generator|devops|evals?"
)
_TOOL_FILES = r"cli|manage|fabfile|build(_\w+)?|\w+_build|install\w*|__main__|release|dodo"
_COMMAND_LINES = {"argparse", "optparse", "click", "typer", "fire", "docopt", "invoke", "setuptools", "cyclopts"}
_SERVES = ("serve_forever", "run_forever", "wait_for_termination", "start_consuming", "run_app", "start_server")


class Contexts:
    def __init__(
        self,
        scopes: list[LexicalScope],
        reader: Reader,
        graph: CallGraph,
        root: Path,
        request_handlers: Collection[LexicalScope],
        task_handlers: Collection[LexicalScope],
    ) -> None:
        self._graph = graph
        self._inner: dict[LexicalScope, list[LexicalScope]] = defaultdict(list)
        for scope in scopes:
            if scope.outer and scope.outer.is_function:
                self._inner[scope.outer].append(scope)
        for wrapper, uses in graph.wrapped_by.items():
            for _, function in uses:
                self._inner[function].append(wrapper)
        self.views = request_handlers
        self.entries = {*request_handlers, *task_handlers}
        self.in_requests = self.reached_from(request_handlers)
        self.in_tasks = self.reached_from(task_handlers)
        self._served = {scope.module for scope in (*self.in_requests, *self.in_tasks)}
        self._servers = servers = {scope_of(call).module for call in reader.calls_named(*_SERVES)}
        modules = [scope for scope in scopes if scope.outer is None]
        self._tools = {module for module in modules if module not in servers and _is_run_by_hand(module, root)}
        self._add_helpers_of_tools(modules, reader, servers)

    def reached_from(self, entries: Iterable[LexicalScope]) -> set[LexicalScope]:
        found, pending = set(), list(entries)
        while pending:
            if (function := pending.pop()) not in found:
                found.add(function)
                pending += self._inner.get(function, ())
                for call in function.calls:
                    pending += self._graph.runs.get(call) or self._graph.detached.get(call, ())
        return found

    def _add_helpers_of_tools(self, modules: list[LexicalScope], reader: Reader, servers: set[LexicalScope]) -> None:
        """A module that only tools import is part of them, unless it stands beside a service's code."""
        imports = {module: reader.modules_imported_by(module) for module in modules}
        importers: dict[LexicalScope, set[LexicalScope]] = defaultdict(set)
        for module, imported in imports.items():
            for each in imported - {module}:
                importers[each].add(module)
        folders = {module.source.path.parent for module in self._served | servers}
        pending = list(self._tools)
        standalone = set(pending)
        while pending:
            for module in imports[pending.pop()] - standalone:
                if importers[module] <= standalone and module.source.path.parent not in folders:
                    standalone.add(module)
                    pending.append(module)
        self._tools |= standalone

    def of(self, node: ast.AST) -> Context:
        scope = owner_of(node)
        if scope in self.in_requests:
            return "request"
        if scope in self.in_tasks:
            return "task"
        is_main = scope.outer is None and scope not in self._servers and _is_under_main_guard(node)
        return "script" if is_main or scope.module in self._tools else "unknown"

    def is_only_for_scripts(self, node: ast.AST) -> bool:
        """Whether it is in a script, or in a function that only scripts call."""
        callers = self._graph.callers.get(owner_of(node), ()) if self.of(node) == "unknown" else ()
        return all(self.of(each) == "script" for each in callers) if callers else self.of(node) == "script"


def _is_under_main_guard(node: ast.AST) -> bool:
    return any(isinstance(each, ast.If) and mentions(each.test, "^__main__$") for each in ancestors(node))


def _is_run_by_hand(module: LexicalScope, root: Path) -> bool:
    """A script, command or build step: somebody watches it, and no request waits behind it."""
    path = module.source.path
    folders = path.parent.relative_to(root).parts if path.is_relative_to(root) else (path.parent.name,)
    if re.fullmatch(_TOOL_FILES, path.stem) or any(
        re.fullmatch(_TOOL_FOLDERS, folder.strip("_.")) for folder in folders
    ):
        return True
    imports = (each.name for bound in module.bindings.values() for each in bound if each.kind == "import")
    return module.source.text.startswith("#!") or any(name.partition(".")[0] in _COMMAND_LINES for name in imports)

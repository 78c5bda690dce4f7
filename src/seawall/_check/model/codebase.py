"""Everything that the rules may ask about a project. Each part is worked out once, when first asked for."""

import ast
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property, lru_cache

from seawall._check.model import entries
from seawall._check.model.auto import Auto
from seawall._check.model.calls import CallGraph
from seawall._check.model.contexts import Contexts
from seawall._check.model.database import DatabaseUse
from seawall._check.model.declared_retries import helper_retries, seawall_retries, seawall_retry
from seawall._check.model.guards import Guard, Guards
from seawall._check.model.imports import Imports
from seawall._check.model.intent import is_repair
from seawall._check.model.libraries import import_names
from seawall._check.model.outbound import Outbound, Outbounds, Reach
from seawall._check.model.reader import Reader
from seawall._check.model.retry import FoundRetry
from seawall._check.model.retry_doubts import doubt_about, keeps_listening, restarts_worker
from seawall._check.model.schedules import scheduled_jobs
from seawall._check.model.scopes import LexicalScope, owner_of, scope_of
from seawall._check.model.syntax import argument
from seawall._check.model.task_retries import task_retries
from seawall._check.model.timeouts import Timeouts, Wait
from seawall._check.model.unreached_retries import obstacle_to
from seawall._check.model.variables import uses_in
from seawall._check.model.webhooks import webhook_receivers
from seawall._check.model.written_retries import WrittenRetries
from seawall._check.reading.deployment import Deployment
from seawall._check.reading.files import find_files
from seawall._check.reading.settings import CheckSettings
from seawall._check.reading.sources import Text, Unreadable, read_text
from seawall._check.reading.versions import Versions
from seawall._check.team_numbers import Numbers

_RECENT_FUNCTIONS = 64


class Codebase:
    def __init__(
        self,
        scopes: list[LexicalScope],
        deployment: Deployment,
        files: Iterable[Text],
        versions: Versions,
        numbers: Numbers,
        settings: CheckSettings,
    ) -> None:
        self.scopes = scopes
        self.deployment = deployment
        self.containers = deployment.containers
        self.numbers = numbers
        self._settings = settings
        modules = [scope for scope in scopes if scope.outer is None]
        self._texts = [file.text for file in files]
        self._found_anywhere: dict[str, bool] = {}
        self._uses_in = lru_cache(_RECENT_FUNCTIONS)(uses_in)
        names = (b.name for scope in scopes for each in scope.bindings.values() for b in each if b.kind == "import")
        self.imported = {".".join(name.split(".")[:parts]) for name in names for parts in (1, 2)}
        self.reader = Reader(scopes, Imports(modules, import_names()))
        self.graph = CallGraph(scopes, self.reader)
        self.outbounds = Outbounds(scopes, self.reader, self.graph, versions, self.imported)
        self.auto = Auto(modules, deployment.launches, self.reader, settings.root)
        self.guards = Guards(scopes, self.reader)
        self.database = DatabaseUse(scopes, self.reader, self.graph, self.imported)

    def calls_named(self, *names: str) -> Iterator[ast.Call]:
        return self.reader.calls_named(*names)

    def anywhere(self, pattern: str) -> bool:
        """Whether any source file or manifest has this text, outside a comment."""
        if pattern not in self._found_anywhere:
            matches = (match for text in self._texts for match in re.finditer(pattern, text))
            self._found_anywhere[pattern] = not all(map(_is_commented, matches))
        return self._found_anywhere[pattern]

    def reads_of(self, value: ast.expr) -> list[ast.expr]:
        """The names that may read this value from the variable that keeps it."""
        return self._uses_in(scope_of(value)).get(value, [])

    @cached_property
    def guard(self) -> dict[Outbound, Guard]:
        return {each: guard for each in self.outbounds.at.values() if (guard := self.guards.dependency(each))}

    def dependency(self, outbound: Outbound) -> str:
        return self.guard[outbound].name if outbound in self.guard else outbound.dependency

    def origin(self, outbound: Outbound) -> ast.AST:
        """Where the project could protect this call once for all its like: its shared client, or else its function."""
        shared = (client for client in outbound.clients if scope_of(client) is not outbound.scope)
        return next(shared, outbound.scope.node)

    @cached_property
    def uses(self) -> dict[ast.Call, list[Outbound]]:
        """The calls that each client makes."""
        uses: dict[ast.Call, list[Outbound]] = {}
        for outbound in self.outbounds.calls:
            for client in outbound.clients:
                uses.setdefault(client, []).append(outbound)
        return uses

    @cached_property
    def methods_used(self) -> dict[ast.Call, set[str]]:
        """For each client, the methods called on it, whether or not they leave the process."""
        used: dict[ast.Call, set[str]] = {}
        for callees in self.reader.library_calls.values():
            for value in callees:
                for made in value.calls:
                    if made in self.outbounds.at and (method := value.path.rpartition("().")[2]):
                        used.setdefault(made, set()).add(method)
        return used

    @cached_property
    def waits(self) -> dict[Outbound, list[Wait]]:
        timeouts = Timeouts(self.scopes, self.reader, self.guards, self.uses, self.anywhere)
        return {each: self._under_auto(each, timeouts.of(each)) for each in self.outbounds.at.values()}

    def _under_auto(self, outbound: Outbound, waits: list[Wait]) -> list[Wait]:
        """`seawall run` gives its timeout to each call that has none, in a request or a task."""
        if not (timeouts := self.auto.of(outbound)):
            return waits
        found = []
        for wait in waits:
            uses = [use.call for use in self.uses.get(wait.at, [])] or [wait.at]
            contexts = set(map(self.contexts.of, uses))
            if wait.how == "set" or contexts - {*timeouts, "unknown"}:
                found.append(wait)
            elif "unknown" in contexts:
                found.append(Wait(wait.at, "hidden", note="`seawall run` gives one only in a request or a task"))
            else:
                found.append(Wait(wait.at, "set", timeouts[min(contexts)]))
        return found

    @cached_property
    def retries(self) -> dict[FoundRetry, list[Reach]]:
        """Each retry, and the outbound calls that it repeats."""
        found = [
            *helper_retries(self.scopes, self.reader),
            *task_retries(self.scopes, self.reader, self.imported),
            *seawall_retries(self.guards, self.reader),
            *WrittenRetries(self.scopes, self.reader, self.graph, self.outbounds),
        ]
        inside: dict[ast.Call, FoundRetry] = {}
        for outbound, guard in self.guard.items():
            is_stub = outbound.library.kind == "rpc" and not guard.wraps_function
            if outbound.makes_client and (outbound.library.protected or is_stub) and guard.has("retry"):
                inside.setdefault(guard.use, seawall_retry(guard, self.reader, [])).clients.append(outbound.call)
        reaches = {retry: self._repeated_by(retry) for retry in (*found, *inside.values()) if not retry.waits_its_turn}
        for retry, reached in reaches.items():
            if not retry.is_queued and (keeps_listening(retry) or restarts_worker(retry, self.reader)):
                retry.reconnects = retry.bounded = retry.selective = True
            retry.doubt = doubt_about(retry, reached, self.reader)
            if not retry.doubt and (obstacle := obstacle_to(retry, reached, self.reader, self.graph)):
                retry.obstacle, retry.doubt = obstacle, "its errors never reach it"
        return {retry: reached for retry, reached in reaches.items() if reached or not retry.is_local}

    def _repeated_by(self, retry: FoundRetry) -> list[Reach]:
        uses = (use for client in retry.clients for use in self.uses.get(client, []))
        own = {name for name in retry.catches if "." not in name} - {"Exception", "BaseException", "?"}
        dispatched = self.outbounds.dispatched(retry.body, own) if own and not retry.waits_its_turn else []
        return self.outbounds.reached(retry.body) + dispatched + [Reach(use.call, use) for use in uses]

    @cached_property
    def retrying(self) -> set[LexicalScope]:
        """The functions that hold a retry, or are under one."""
        return {owner_of(retry.use or retry.at) for retry in self.retries}

    def retried_dependency(self, retry: FoundRetry) -> str:
        return next((self.dependency(reach.outbound) for reach in self.retries[retry]), "")

    @cached_property
    def routes(self) -> list[entries.RouteEntry]:
        return list(entries.routes(self.scopes, self.reader))

    @cached_property
    def consumers(self) -> list[entries.ConsumerEntry]:
        late_acks = self.anywhere(r"""(acks_late|ACKS_LATE)["']?\]?\s*[=:] True""")
        return list(entries.consumers(self.scopes, self.reader, self.outbounds, late_acks))

    @cached_property
    def redelivered(self) -> set[LexicalScope]:
        """The handlers and saga steps that Seawall runs again if they raise."""
        steps = [step for _, step in entries.saga_steps(self.reader)]
        given = (each for step in steps for each in (argument(step, "function", 1), argument(step, "undo")))
        functions = {function for each in given for function in self.reader.functions(each)}
        return functions | {each.scope for each in self.consumers if each.broker == "Seawall"}

    @cached_property
    def webhooks(self) -> list[entries.ConsumerEntry]:
        return list(webhook_receivers(self.scopes, self.routes, self.reader))

    @cached_property
    def handlers(self) -> set[LexicalScope]:
        """The functions that run for each request or message."""
        return {route.handler for route in self.routes} | {consumer.scope for consumer in self.consumers}

    @cached_property
    def contexts(self) -> Contexts:
        views = [scope for scope in self.scopes if entries.handles_requests(scope, self.reader)]
        tasks = [consumer.scope for consumer in self.consumers]
        tasks += [scope for scope in self.scopes if entries.is_task_method(scope, self.reader)]
        requests = {*views, *(route.handler for route in self.routes)}.difference(tasks)
        return Contexts(self.scopes, self.reader, self.graph, self._settings.root, requests, tasks)

    @cached_property
    def scheduled(self) -> set[LexicalScope]:
        """The functions that a schedule names."""
        return set(scheduled_jobs(self.scopes, self.reader, self._texts))

    @cached_property
    def periodic(self) -> set[LexicalScope]:
        """The functions that only a scheduler's jobs lead to. A task that needs no arguments counts as such a job."""
        tasks = filter(entries.is_task, self.scopes)
        jobs = self.scheduled | {each for each in tasks if not entries.is_one_off_task(each)}
        return self.contexts.reached_from(jobs) - self.contexts.reached_from(self.contexts.entries - jobs)

    @cached_property
    def repairs(self) -> set[ast.Call]:
        """The calls on the way from a periodic job that repairs failures to each remote call that it makes."""
        jobs = (each for each in self.periodic if is_repair(each.name))
        return {call for job in jobs for reach in self.outbounds.reached(job.node.body) for call in reach.calls}

    @cached_property
    def test_texts(self) -> list[str]:
        texts = []
        for path in find_files([self._settings.root], self._settings).tests:
            with suppress(Unreadable):
                texts.append(read_text(path))
        return texts


def _is_commented(match: re.Match[str]) -> bool:
    before = match.string[max(0, match.start() - 200) : match.start()].rpartition("\n")[2]
    return re.search(r"(^|\s)#", before) is not None

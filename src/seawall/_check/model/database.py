"""Reads and writes through an ORM, known by their spelling, since a model object's type is seldom visible."""

import ast
import re
from functools import cached_property

from seawall._check.model.calls import CallGraph, bases_of, subscriptions
from seawall._check.model.intent import only_reads
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope, scope_of
from seawall._check.model.summaries import Summary
from seawall._check.model.syntax import (
    Region,
    ancestors,
    argument,
    can_both_run,
    dotted,
    find,
    holds,
    is_constant,
    last_name,
    mentions,
    parent,
    receiver,
    start,
)
from seawall._check.model.values import Foreign, Instance

_ACTIVE_RECORD = {"django", "rest_framework", "peewee", "mongoengine", "tortoise", "beanie"}
_MANAGER_WRITES = r"a?(create|update|delete|get_or_create|update_or_create|bulk_create|bulk_update)"
_INHERITED_WRITES = (
    r"create|update|partial_update|destroy|perform_(create|update|destroy)|(save|delete)_model|form_valid"
)
_SQL_RUNNERS = r"execute(many)?|run|one|all|fetch(row|val|_one|_val)?"
_MAY_WRITE = (
    rf"{_MANAGER_WRITES}|{_INHERITED_WRITES}|{_SQL_RUNNERS}|commit|add(_all)?|merge|flush|remove|set|clear|a?save"
    r"|\w+_(one|many)"
)
_PERSISTS = r"a?(save|create|update|delete)|flush"
_NOT_MODELS = r"(?i)storage|cache|workbook|^wb|session$|^client|^requests|^super$|pipe(?!line)"
_SDKS = r"(?i)client|api|sdk|service|gateway|conn|stripe|twilio|project|repo"
_FILES = r"(?i)image|img|(?<!pro)file"
_ENDS_QUERY = r"a?(get|first|last|create|get_or_create|aggregate|in_bulk|count|exists)"
_SIGNALS = r"^(post|pre)_(save|delete)$|^m2m_changed$|^after_(insert|create|save|update|delete|flush|commit)$"
_SAVES_FOR_SUBCLASS = r"(rest_framework|django\.views)\..*(Model|(Create|Update|Delete|Destroy)(API)?View)|.*ModelAdmin"
_SESSION = r"(session|\bdb|\btx)$"
_SQL_WRITE = r"(?i)\s*(insert|update|delete)\s"
_ENDS = ("commit", "rollback", "close", "remove")
_MOST_STEPS, _MOST_ORIGINS, _MOST_LAYERS = 4, 10, 2
_OPENERS = ("atomic", "begin", "begin_nested", "in_transaction")


def has_left_session(query: ast.Call, later: ast.Call) -> bool:
    """Whether a `with` opened this query's session or its transaction, and has ended before the later call."""
    calls = (each for each in (query, *ancestors(query)) if isinstance(each, ast.Call))
    sessions = {dotted(receiver(each)).partition(".")[0] for each in calls} - {""}
    for block in (each for each in ancestors(query) if isinstance(each, (ast.With, ast.AsyncWith))):
        begun = (dotted(each.context_expr) for each in block.items if last_name(each.context_expr) == "begin")
        opened = {*(dotted(each.optional_vars) for each in block.items), *(each.partition(".")[0] for each in begun)}
        if sessions & opened and not holds(block.body, later):
            return True
    return False


class DatabaseUse:
    def __init__(self, scopes: list[LexicalScope], reader: Reader, graph: CallGraph, imported: set[str]) -> None:
        self._scopes = scopes
        self._graph = graph
        self._reader = reader
        self._has_models = bool(imported & _ACTIVE_RECORD)
        self.has_sessions = bool(imported & {"sqlalchemy", "sqlmodel", "flask_sqlalchemy"})
        self._relations = {name for scope in scopes if scope.is_class for name in self._relations_of(scope)}
        self._writes: dict[LexicalScope, list[ast.Call]] = {}
        self._ending_calls: dict[LexicalScope, list[ast.Call]] = {}

    def _relations_of(self, model: LexicalScope) -> list[str]:
        names = []
        for call in model.calls:
            names += self._reader.strings(argument(call, "related_name"))
            if last_name(call).endswith("ManyToManyField") and isinstance(above := parent(call), ast.Assign):
                names.append(last_name(above.targets[0]))
        return names

    def writes(self, call: ast.Call) -> bool:
        """Whether this call itself changes rows or commits."""
        name, chain = last_name(call), dotted(receiver(call))
        if not chain or self._is_told_not_to_save(call):
            return False
        if name == "commit":
            paths = [value.path for value in self._reader.foreign(receiver(call))]
            elsewhere = re.search(
                "consumer|git|repo$|index|writer|solr|channel|kafka", " ".join([chain, *paths]).lower()
            )
            return not elsewhere and not call.args
        if re.fullmatch(_SQL_RUNNERS, name) and call.args:
            built = re.match(r"sql(alchemy|model)\.[\w.]*(insert|update|delete)\(", self._reader.path(call.args[0]))
            return bool(built or re.match(_SQL_WRITE, self._reader.text(call.args[0])))
        if name in ("update", "delete") and self.has_sessions and re.search(r"\.query\b", chain):
            return True
        if name in ("add", "add_all", "merge", "flush", "delete") and re.search(_SESSION, chain.lower()):
            is_other = name == "delete" and (
                call.keywords or self._reader.path(call.func).startswith(("requests", "httpx", "aiohttp"))
            )
            return not is_other and (self.has_sessions or scope_of(call).mentions("^commit$"))
        if re.fullmatch("(insert|update|delete|replace)_(one|many)", name):
            return True
        return self._has_models and self._model_write(call, name, chain)

    def _is_told_not_to_save(self, call: ast.Call) -> bool:
        """As a form is by `commit=False`. With a session, that only leaves the commit to the caller."""
        options = ("save", "persist") if self.has_sessions else ("save", "persist", "commit")
        return any(each.arg in options and is_constant(each.value, False) for each in call.keywords)

    def _model_write(self, call: ast.Call, name: str, chain: str) -> bool:
        last = chain.rpartition(".")[2]
        is_relation = "." in chain and (last in self._relations or last.endswith("_set"))
        if name == "update" and not (call.args or call.keywords):
            return False
        if name in ("add", "remove", "set", "clear"):
            return is_relation
        if name == "create" and self._is_on_unknown_relation(call, chain):
            return True
        if chain in ("super", "self") and re.fullmatch(_INHERITED_WRITES, name) and self._is_inherited_write(call):
            return True
        if re.fullmatch(_MANAGER_WRITES, name) and (
            is_relation or self._is_queryset(receiver(call)) or (chain == "self" and self._is_in_manager(call))
        ):
            return True
        if name in ("save", "asave", "delete") and chain == "super":
            return name != "delete" or "Model" in self._reader.path(call.func)
        if name not in ("save", "asave", "delete", "adelete") or call.args or re.search(_NOT_MODELS, chain):
            return False
        is_bare_save = name == "save" and all(each.arg == "update_fields" for each in call.keywords)
        if re.search(_FILES, chain) and not is_bare_save:  # A file has to be told where to go, and a row does not.
            return False
        known = [value for value in self._reader.values(call.func) if isinstance(value, Foreign)]
        is_model = any(value.subclass and self._is_model(value.subclass) for value in known)
        return not known or is_model or any(value.path.startswith(tuple(_ACTIVE_RECORD)) for value in known)

    def _is_on_unknown_relation(self, call: ast.Call, chain: str) -> bool:
        """As `line.notes.create(text=...)` is, where a library declares the relation. An SDK is spelled alike."""
        is_spelled_so = re.fullmatch(r"(?!self\.)\w+\.\w+s", chain) and not re.search(_SDKS, chain)
        is_unknown = self._reader.is_unknown(call.func) and call not in self._graph.runs
        return bool(is_spelled_so) and is_unknown and not call.args and bool(call.keywords)

    def _is_inherited_write(self, call: ast.Call) -> bool:
        """Whether it is the method with which a model's serializer, view or admin page saves a row."""
        paths = (each.path for each in self._reader.foreign(call.func))
        return any(re.match(_SAVES_FOR_SUBCLASS, each) for each in paths)

    def _is_model(self, cls: LexicalScope) -> bool:
        """It may inherit by way of a library's base class, of any name."""
        has_fields = any(self._reader.path(each.func).startswith("django.db.models.") for each in cls.calls)
        return has_fields or any("Model" in base for base in bases_of(cls, self._reader))

    def _is_in_manager(self, call: ast.Call) -> bool:
        owner = scope_of(call).owner
        bases = bases_of(owner, self._reader) if owner else []
        return any(re.fullmatch(r"django\..*\.(Manager|QuerySet)", base) for base in bases)

    def _is_queryset(self, target: ast.expr | None, depth: int = 0) -> bool:
        if re.search(r"\.((\w+_)?objects|filter|exclude|get_queryset|select_for_update)\b", dotted(target)):
            return True
        while isinstance(target, (ast.Call, ast.Attribute)):
            functions = self._reader.targets.get(target, []) if isinstance(target, ast.Call) else []
            if functions and depth <= 2:
                results = (each for function in functions for each in function.results)
                return any(self._is_queryset(each, depth + 1) for each in results)
            target = target.func if isinstance(target, ast.Call) else target.value
        if not isinstance(target, ast.Name) or depth > 2:
            return False
        values = (binding.value for binding in self._reader.bindings(target) if binding.kind == "value")
        chains = (value for value in values if not re.fullmatch(_ENDS_QUERY, last_name(value)))
        return target.id in ("queryset", "qs") or any(self._is_queryset(each, depth + 1) for each in chains)

    @cached_property
    def _writing_calls(self) -> dict[ast.Call, None]:
        """The ORM's writes, and calls of the project's own `save`, `update` and their like that lead to one."""
        names = [name for name in self._reader.named if re.fullmatch(_MAY_WRITE, name)]
        calls = list(self._reader.calls_named(*names))
        own = dict.fromkeys(filter(self.writes, calls))
        leads_to = self._summary_of(own).through
        wrappers = (call for call in calls if re.fullmatch(_PERSISTS, last_name(call)) and receiver(call))
        return own | {call: None for call in wrappers if any(way.hops <= _MOST_LAYERS for _, way in leads_to(call))}

    @cached_property
    def _summary(self) -> Summary[None]:
        return self._summary_of(self._writing_calls)

    def _summary_of(self, writes: dict[ast.Call, None]) -> Summary[None]:
        # A getter that makes a missing row does not turn all who call it into writers.
        return Summary(
            self._graph, writes.items(), 1, lambda call: not only_reads(last_name(call)) or "create" in last_name(call)
        )

    @cached_property
    def listeners(self) -> set[LexicalScope]:
        """The functions that run when a row is saved or deleted."""
        connected = {f for signal, f in subscriptions(self._scopes, self._reader) if mentions(signal, _SIGNALS)}
        return connected | {
            scope for scope in self._scopes if scope.decorators and mentions(scope.decorators, _SIGNALS)
        }

    def distance(self, call: ast.Call) -> int | None:
        """How many of the project's functions lie between this call and a write, or None if it leads to none."""
        if self._is_told_not_to_save(call):
            return None
        if call in self._writing_calls:
            return 0
        return min((chain.hops for _, chain in self._summary.through(call)), default=None)

    def writes_in(self, function: LexicalScope) -> list[ast.Call]:
        """Its calls that write, themselves or through other functions, in source order."""
        if function not in self._writes:
            calls = (call for call in function.calls if self.distance(call) is not None)
            self._writes[function] = sorted(calls, key=start)
        return self._writes[function]

    @cached_property
    def _columns(self) -> dict[str, set[LexicalScope]]:
        """Each name of a column of SQLAlchemy's, and the classes that have it."""
        found: dict[str, set[LexicalScope]] = {}
        for call in self._reader.calls_named("Column", "mapped_column") if self.has_sessions else ():
            holder = parent(call)
            if scope_of(call).is_class and isinstance(holder, (ast.Assign, ast.AnnAssign)):
                target = holder.targets[0] if isinstance(holder, ast.Assign) else holder.target
                found.setdefault(last_name(target), set()).add(scope_of(call))
        return found

    def columns_set_in(self, function: LexicalScope) -> list[ast.Attribute]:
        stores = (each for each in function.stores if isinstance(each, ast.Attribute) and each.attr in self._columns)
        return [each for each in stores if all(self._may_have(v, each.attr) for v in self._reader.values(each.value))]

    def _may_have(self, row: object, column: str) -> bool:
        if isinstance(row, Instance):
            return not self._columns[column].isdisjoint(self._reader.lineage(row.of))
        return not isinstance(row, Foreign) or "sqlalchemy" in row.path

    def inserts(self, call: ast.Call) -> bool:
        """Whether doing it twice makes two rows."""
        name, chain = last_name(call), dotted(receiver(call)).lower()
        if re.fullmatch(_SQL_RUNNERS, name) and call.args:
            return bool(re.match(r"(?i)\s*insert\s|\s*update\s.*=\s*\w+\s*[+-]", self._reader.text(call.args[0])))
        if name in ("add", "add_all"):
            return bool(re.search(_SESSION, chain))
        return name in ("create", "acreate", "bulk_create", "insert_one", "insert_many") and self.writes(call)

    def touches(self, call: ast.Call) -> bool:
        name, chain = last_name(call), dotted(receiver(call)).lower()
        on_connection = name in ("execute", "exec", "cursor", "ensure_connection", "query", "scalar", "fetchval")
        is_query = re.search(r"\.((\w+_)?objects|query)\b", chain)
        return bool(is_query or (on_connection and re.search(r"session|conn|\bdb|_db|cursor|engine|database", chain)))

    def gives_rows(self, value: ast.expr) -> bool:
        """Whether this is the result of a query, also by way of a variable or a function."""
        layer = [value]
        for _ in range(_MOST_STEPS):
            calls = find(layer, ast.Call)
            if any(self._reader.path(each.func).startswith("boto3") for each in calls):
                return False  # Its collections are spelled like Django's.
            if any(map(self.touches, calls)) or any(map(self._is_queryset, layer)):
                return True
            names = (name for each in layer for name in find(each, ast.Name) if name.id in scope_of(name).bindings)
            layer = [each.value for name in names for each in self._reader.bindings(name) if each.value][:_MOST_ORIGINS]
            layer += [each for call in calls for f in self._reader.targets.get(call, ()) for each in f.results[-1:]]
        return False

    @cached_property
    def _endings(self) -> Summary[None]:
        return Summary(self._graph, ((call, None) for call in self._reader.calls_named(*_ENDS) if self._ends(call)), 1)

    def _ends(self, call: ast.Call) -> bool:
        name = last_name(call)
        return name in _ENDS[:2] or (name in _ENDS and re.search(_SESSION, dotted(receiver(call)).lower()) is not None)

    def may_end_transaction(self, call: ast.Call) -> bool:
        """Inside Django's `atomic` nothing can, so there a helper's `commit` is another library's."""
        return self._ends(call) or (self.has_sessions and bool(self._endings.through(call)))

    def is_uncommitted(self, write: ast.Call, later: ast.Call) -> bool:
        """Whether a session still holds this write at a later call of the same function."""
        if not self.has_sessions or self._has_models or start(write) >= start(later) or has_left_session(write, later):
            return False
        between = (each for each in self._endings_in(scope_of(write)) if start(write) <= start(each) <= start(later))
        return not any(can_both_run(each, later) for each in between)

    def _endings_in(self, function: LexicalScope) -> list[ast.Call]:
        if function not in self._ending_calls:
            self._ending_calls[function] = list(filter(self.may_end_transaction, function.calls))
        return self._ending_calls[function]

    @cached_property
    def openers(self) -> set[str]:
        """The names of what opens a transaction: a library's, and the project's own context managers around those."""
        found = set(_OPENERS)
        for call in self._reader.calls_named("atomic"):
            function, block = scope_of(call), parent(item) if isinstance(item := parent(call), ast.withitem) else None
            if block in function.node.body and function.decorated("contextmanager") and find(block, ast.Yield):
                found.add(function.name)
        return found

    def opens_transaction(self, opener: ast.expr) -> bool:
        """Whether this decorator, or this item of a `with`, does."""
        return last_name(opener) in self.openers

    def in_transaction(self, call: ast.Call) -> bool:
        blocks = [node for node in ancestors(call) if isinstance(node, (ast.With, ast.AsyncWith))]
        openers = [item.context_expr for block in blocks for item in block.items] + scope_of(call).decorators
        return any(map(self.opens_transaction, openers))

    def increments(self, region: Region) -> list[ast.AugAssign]:
        changes = [node for node in find(region, ast.AugAssign) if isinstance(node.target, ast.Attribute)]
        changes = [node for node in changes if not dotted(node.target).startswith("self.")]
        return changes if any(map(self.writes, find(region, ast.Call))) else []

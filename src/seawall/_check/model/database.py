"""Reads and writes through an ORM, known by their spelling, since a model object's type is seldom visible."""

import ast
import re

from seawall._check.model.reader import Reader
from seawall._check.model.scopes import Scope, scope_of
from seawall._check.model.syntax import Region, ancestors, argument, dotted, find, last_name, parent, receiver, start
from seawall._check.model.values import Foreign

_ACTIVE_RECORD = {"django", "peewee", "mongoengine", "tortoise", "beanie"}
_MANAGER_WRITES = r"a?(create|update|delete|get_or_create|update_or_create|bulk_create|bulk_update)"
_NOT_MODELS = r"(?i)storage|cache|image|img|file|workbook|^wb|session$|^client|^requests|^super$|pipe"
_SESSION = r"(session|\bdb|\btx)$"
_SQL_WRITE = r"(?i)\s*(insert|update|delete)\s"


class Database:
    def __init__(self, scopes: list[Scope], reader: Reader, imported: set[str]) -> None:
        self._reader = reader
        self._has_models = bool(imported & _ACTIVE_RECORD)
        self._has_sessions = bool(imported & {"sqlalchemy", "sqlmodel", "flask_sqlalchemy"})
        self._relations = {name for scope in scopes if scope.is_class for name in self._relations_of(scope)}
        self._writers: dict[Scope, bool] = {}
        self._writes: dict[Scope, list[ast.Call]] = {}

    def _relations_of(self, model: Scope) -> list[str]:
        names = []
        for call in model.calls:
            names += self._reader.strings(argument(call, "related_name"))
            if last_name(call).endswith("ManyToManyField") and isinstance(above := parent(call), ast.Assign):
                names.append(last_name(above.targets[0]))
        return names

    def writes(self, call: ast.Call) -> bool:
        """Whether this call itself changes rows or commits."""
        name, chain = last_name(call), dotted(receiver(call))
        if not chain:
            return False
        if name == "commit":
            paths = [value.path for value in self._reader.foreign(receiver(call))]
            elsewhere = re.search(
                "consumer|git|repo$|index|writer|solr|channel|kafka", " ".join([chain, *paths]).lower()
            )
            return not elsewhere and not call.args
        if name in ("execute", "executemany") and call.args:
            built = re.match(r"sql(alchemy|model)\.[\w.]*(insert|update|delete)\(", self._reader.path(call.args[0]))
            return bool(built or re.match(_SQL_WRITE, self._reader.text(call.args[0])))
        if name in ("add", "add_all", "merge", "flush") and self._has_sessions and re.search(_SESSION, chain.lower()):
            return True
        if re.fullmatch("(insert|update|delete|replace)_(one|many)", name):
            return True
        return self._has_models and self._model_write(call, name, chain)

    def _model_write(self, call: ast.Call, name: str, chain: str) -> bool:
        last = chain.rpartition(".")[2]
        is_relation = "." in chain and (last in self._relations or last.endswith("_set"))
        if name in ("add", "remove", "set", "clear"):
            return is_relation
        if re.fullmatch(_MANAGER_WRITES, name) and (is_relation or re.search(r"\.(objects|filter|exclude)\b", chain)):
            return True
        if name in ("save", "asave") and chain == "super":
            return True
        if name not in ("save", "asave", "delete", "adelete") or call.args or re.search(_NOT_MODELS, chain):
            return False
        known = [value for value in self._reader.values(call.func) if isinstance(value, Foreign)]
        is_model = any(value.subclass and "Model" in value.path for value in known)  # By way of a library's base class.
        return (
            not known or is_model or any(value.path.startswith((*_ACTIVE_RECORD, "rest_framework")) for value in known)
        )

    def writes_in(self, function: Scope) -> list[ast.Call]:
        """Its calls that write, themselves or in the function that they call, in source order."""
        if function not in self._writes:
            self._writes[function] = sorted(filter(self._leads_to_write, function.calls), key=start)
        return self._writes[function]

    def _leads_to_write(self, call: ast.Call) -> bool:
        functions = self._reader.targets.get(call, [])
        for function in functions:
            if function not in self._writers:
                self._writers[function] = any(map(self.writes, function.calls))
        return self.writes(call) or any(self._writers[function] for function in functions)

    def inserts(self, call: ast.Call) -> bool:
        """Whether doing it twice makes two rows."""
        name, chain = last_name(call), dotted(receiver(call)).lower()
        if name in ("execute", "executemany") and call.args:
            return bool(re.match(r"(?i)\s*insert\s|\s*update\s.*=\s*\w+\s*[+-]", self._reader.text(call.args[0])))
        if name in ("add", "add_all"):
            return bool(re.search(_SESSION, chain))
        return name in ("create", "acreate", "bulk_create", "insert_one", "insert_many") and self.writes(call)

    def touches(self, call: ast.Call) -> bool:
        name, chain = last_name(call), dotted(receiver(call)).lower()
        on_connection = name in ("execute", "exec", "cursor", "ensure_connection", "query", "scalar", "fetchval")
        is_query = re.search(r"\.(objects|query)\b", chain)
        return bool(is_query or (on_connection and re.search(r"session|conn|\bdb|_db|cursor|engine|database", chain)))

    def in_transaction(self, call: ast.Call) -> bool:
        blocks = [node for node in ancestors(call) if isinstance(node, (ast.With, ast.AsyncWith))]
        openers = [item.context_expr for block in blocks for item in block.items] + scope_of(call).decorators
        return any(last_name(opener) in ("atomic", "begin", "begin_nested", "in_transaction") for opener in openers)

    def increments(self, region: Region) -> list[ast.AugAssign]:
        changes = [node for node in find(region, ast.AugAssign) if isinstance(node.target, ast.Attribute)]
        changes = [node for node in changes if not dotted(node.target).startswith("self.")]
        return changes if any(map(self.writes, find(region, ast.Call))) else []

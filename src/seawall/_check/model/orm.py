"""How an ORM hands out objects of the project's own classes: from a query, and along a relation.

Most of an application's logic is in its models' methods, and a variable that holds a row is seldom annotated.
`Resolver` asks here, so that `Order.objects.get(id=1).customer.notify()` leads to `Customer.notify`.
"""

import ast
import re

from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import argument, last_name
from seawall._check.model.values import NOTHING_KNOWN, Foreign, Instance, Rows, Values

_MANAGER = re.compile(r"(\w+_)?objects|query|_default_manager")
_GIVES_ONE_ROW = re.compile(r"a?(get|create|first|last|latest|earliest|one|one_or_none|\w+_or_404)")
_GIVES_ROWS = re.compile(
    r"all|filter(_by)?|exclude|order_by|distinct|annotate|using|only|defer|a?iterator|limit|options|join"
    r"|(select|prefetch)_related|(select|with)_for_update"
)
_TO_ONE = ("ForeignKey()", "OneToOneField()", ".relationship()")


def is_manager(name: str) -> bool:
    """Whether a model's attribute of this name starts a query."""
    return _MANAGER.fullmatch(name) is not None


def result_of(query: Rows, method: str) -> Values:
    """What one of the ORM's own methods gives."""
    if _GIVES_ONE_ROW.fullmatch(method):
        return (Instance(query.model),)
    return (query,) if _GIVES_ROWS.fullmatch(method) else NOTHING_KNOWN


def related_model(field: Foreign) -> ast.expr | None:
    """The argument that names the model at the other end, if this is a relation."""
    is_relation = field.calls and field.path.endswith((*_TO_ONE, "ManyToManyField()"))
    return argument(field.calls[-1], "to", 0) if is_relation else None


def across(field: Foreign, model: LexicalScope) -> Instance | Rows:
    return Instance(model) if field.path.endswith(_TO_ONE) else Rows(model)


def model_name(given: ast.expr) -> str:
    """`Order` for `"shop.Order"`, and `User` for the setting that names Django's user."""
    if isinstance(given, ast.Constant):
        return str(given.value).rpartition(".")[2]
    return "User" if last_name(given) == "AUTH_USER_MODEL" else ""

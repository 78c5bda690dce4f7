"""Which exception types inherit from which, by the names that `Reader.type_names` gives them."""

import ast
import builtins
from collections import defaultdict

from seawall._check.model.libraries import table
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import ancestors, parent, start

_TOO_WIDE = {"Exception", "BaseException", "object", "?"}


class ErrorTypes:
    def __init__(self, scopes: list[LexicalScope], reader: Reader) -> None:
        self._reader = reader
        self._classes: dict[str, list[LexicalScope]] = defaultdict(list)
        for scope in (each for each in scopes if each.is_class):
            self._classes[scope.name].append(scope)

    def overlap(self, some: list[str], others: list[str]) -> bool:
        """Whether a type of one list is, or inherits from, a type of the other."""
        return self._includes(some, others) or self._includes(others, some)

    def _includes(self, wide: list[str], narrow: list[str]) -> bool:
        return any(set(map(_short, wide)) & self._lineage(name) - _TOO_WIDE for name in narrow)

    def _lineage(self, name: str) -> set[str]:
        classes = self._classes.get(name, [])
        bases = self._reader.lineage(classes[0]) if len(classes) == 1 else []
        own = {each.name for each in bases if isinstance(each, LexicalScope)}
        foreign = [each.path for each in bases if not isinstance(each, LexicalScope)] if classes else [name]
        return {_short(name), *own}.union(*map(_library_lineage, foreign))


def is_in_dead_handler(node: ast.AST, reader: Reader) -> bool:
    """Whether it is in an `except` whose every error an earlier `except` takes first."""
    for handler in (each for each in (node, *ancestors(node)) if isinstance(each, ast.ExceptHandler)):
        earlier = (each for each in getattr(parent(handler), "handlers", ()) if start(each) < start(handler))
        taken = {_short(name) for each in earlier for name in reader.type_names(each.type)} - {"?"}
        names = reader.type_names(handler.type)
        if names and all(taken & _library_lineage(name) for name in names):
            return True
    return False


def _short(name: str) -> str:
    """`requests.Timeout` for `requests.exceptions.Timeout` too."""
    return f"{name.partition('.')[0]}.{name.rpartition('.')[2]}" if "." in name else name


def _library_lineage(name: str) -> set[str]:
    if isinstance(builtin := getattr(builtins, name, None), type):
        return {each.__name__ for each in builtin.__mro__}
    package, _, error = _short(name).partition(".")
    parents = (each for each, children in table()["subclasses"].get(package, {}).items() if error in children)
    return {_short(name)}.union(*(_library_lineage(f"{package}.{each}") for each in parents))

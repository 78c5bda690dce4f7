"""What looks public is what the API reference documents, and nothing else."""

import importlib
import inspect
import re
from pathlib import Path

import pytest

import seawall
from tests.support.docs import find_page

SOURCE = Path(seawall.__file__).parent
# Django, pytest and Python find these by their names.
FOUND_BY_NAME = re.compile(r"seawall\.(django\.(apps|models|migrations|management)|testing\.plugin)\b")


def documented():
    """The names that the reference lists, by module."""
    page = find_page("api.md")
    sections = dict(part.split("\n", 1) for part in page.read_text(encoding="utf-8").split("\n## ")[1:])
    names = {"seawall": {name for row in rows(sections["`seawall`"]) for name in quoted(row[0])}}
    for module, _, listed, *_ in rows(sections["Modules"]):
        names.setdefault(quoted(module)[0], set()).update(quoted(listed))
    return names


def rows(section):
    return [line.strip("|").split("|") for line in section.split("\n") if line.startswith("| `")]


def quoted(cell):
    return re.findall(r"`([\w.]+)`", cell)


DOCUMENTED = documented()
each_module = pytest.mark.parametrize("name", DOCUMENTED)


def test_every_module_without_an_underscore_is_in_the_reference():
    paths = (path.relative_to(SOURCE.parent).with_suffix("") for path in SOURCE.rglob("*.py"))
    modules = {".".join(path.parts).removesuffix(".__init__") for path in paths}
    public = {module for module in modules if "._" not in module and not FOUND_BY_NAME.match(module)}
    # A package that only holds documented modules needs no row of its own.
    parents = {module.rpartition(".")[0] for module in DOCUMENTED}
    assert public - parents == DOCUMENTED.keys() - parents


@each_module
def test_a_module_exports_what_the_reference_lists(name):
    module = importlib.import_module(name)
    assert set(module.__all__) <= DOCUMENTED[name]
    # A name that needs a further extra is loaded on first use, and is left out of `__all__` for `import *`.
    for late in DOCUMENTED[name] - set(module.__all__):
        assert late not in vars(module)
        assert getattr(module, late)


@each_module
def test_an_error_prints_under_its_documented_name(name):
    module = importlib.import_module(name)
    for error in (getattr(module, each, None) for each in DOCUMENTED[name] if each[0].isupper()):
        if inspect.isclass(error) and issubclass(error, BaseException):
            assert error.__name__ in DOCUMENTED[error.__module__]

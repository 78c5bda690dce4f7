"""Finds the application's own objects from a command line: `package.module:attribute`."""

import importlib
import operator
import os
import sys
from types import ModuleType

import click

from seawall._cli import COULD_NOT_RUN


class CannotRun(click.ClickException):
    """The command could not do its job. It ends with one line and exit code 2."""

    exit_code = COULD_NOT_RUN


def load_module(name: str) -> ModuleType:
    """Import from the current folder too, as `python -m` does. A fault inside the module keeps its traceback."""
    if not all(part.isidentifier() for part in name.split(".")) or name.endswith(".py"):
        raise CannotRun(f"{name!r} is not a module's name: write app.main for the file app/main.py")
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if f"{name}.".startswith(f"{error.name}."):
            raise CannotRun(f"there is no module {name!r} in the current folder or on the Python path") from None
        raise


def load_attribute(target: str) -> object:
    module, _, path = target.partition(":")
    if not path:
        raise CannotRun(f"{target!r} must have the form module:attribute, such as app.main:store")
    loaded = load_module(module)
    try:
        return operator.attrgetter(path)(loaded)
    except AttributeError:
        raise CannotRun(f"the module {module!r} has no attribute {path!r}") from None

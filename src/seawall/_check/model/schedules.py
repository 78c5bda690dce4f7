"""The jobs that a scheduler runs again and again."""

import ast
import re
from collections.abc import Iterable, Iterator

from seawall._check.model.entries import is_task
from seawall._check.model.reader import Reader
from seawall._check.model.scopes import LexicalScope
from seawall._check.model.syntax import argument, find, mentions

_BEAT_ENTRY = r"""["']task["']\s*:\s*["']([\w.-]+)["']"""
_DECORATORS = r"periodic|^cron\w*$|^schedule[dr]\w*$|^repeat_every$"
_SCHEDULES = ("add_periodic_task", "add_job", "cron")


def scheduled_jobs(scopes: list[LexicalScope], reader: Reader, texts: Iterable[str]) -> Iterator[LexicalScope]:
    """Those that Celery beat's settings, a decorator or a scheduler's call names."""
    names = {name for text in texts if "schedule" in text for name in re.findall(_BEAT_ENTRY, text)}
    last_names = {name.rpartition(".")[2] for name in names}
    for function in (each for each in scopes if each.is_function and each.decorators):
        calls = (each for each in function.decorators if isinstance(each, ast.Call))
        own_names = {name for each in calls for name in reader.strings(argument(each, "name"))}
        is_listed = function.name in last_names or not own_names.isdisjoint(names)
        if (is_listed and is_task(function)) or mentions(function.decorators, _DECORATORS):
            yield function
    for call in reader.calls_named(*_SCHEDULES):
        given = find([*call.args[:2], *filter(None, [argument(call, "func")])], (ast.Name, ast.Attribute))
        yield from (function for each in given for function in reader.functions(each))

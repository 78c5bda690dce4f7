"""Django's cache and file storage, whose plain methods wait for a server if the settings name one."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from seawall._check.model.codebase import Codebase
from seawall._check.model.libraries import Library
from seawall._check.model.outbound import Outbound
from seawall._check.model.syntax import last_name, parent, receiver

_CACHE_METHODS = ("get", "set", "add", "delete", "touch", "incr", "decr", "has_key", "get_or_set", "clear")
_CACHE_METHODS_FOR_MANY = ("get_many", "set_many", "delete_many")
_FILE_METHODS = ("open", "read", "readlines", "chunks", "save", "delete", "exists", "listdir", "size")
_CACHE = r"django\.core\.cache\.(cache|caches\[\])\.\w+"
_STORAGE = r"django\.core\.files\.storage\.(default_storage|storages\[\])\.\w+"
_REMOTE_CACHE = r"RedisCache|\.memcached\.|DatabaseCache|ValkeyCache"
_REMOTE_STORAGE = r"storages\.backends\.|minio_storage"
_FILES = Library("Django's storage", "api", [], set_on="unknown")


class Access(NamedTuple):
    store: str
    is_remote: bool
    """Whether the project names a backend that is on another machine."""


def django_accesses(code: Codebase) -> Iterator[tuple[ast.Call, Access]]:
    if "django" not in code.imported:
        return
    for call in code.calls_named(*_CACHE_METHODS, *_CACHE_METHODS_FOR_MANY):
        if re.fullmatch(_CACHE, code.reader.path(call.func)):
            yield call, Access("Django's cache", code.anywhere(_REMOTE_CACHE))
    yield from ((call, Access(_FILES.name, code.anywhere(_REMOTE_STORAGE))) for call in _file_accesses(code))


def remote_file_accesses(code: Codebase) -> dict[ast.Call, Outbound]:
    is_remote = "django" in code.imported and code.anywhere(_REMOTE_STORAGE)
    calls = _file_accesses(code) if is_remote else ()
    return {call: Outbound(call, _FILES, (), dependency=_FILES.name) for call in calls}


def _file_accesses(code: Codebase) -> Iterator[ast.Call]:
    declared = map(parent, code.calls_named("FileField", "ImageField"))
    fields = {last_name(each.targets[0]) for each in declared if isinstance(each, ast.Assign)}
    for call in code.calls_named(*_FILE_METHODS):
        field = target.attr if isinstance(target := receiver(call), ast.Attribute) else ""
        is_sure = field != "file" or last_name(call) in ("save", "delete")  # An upload has a local `file` to read.
        if (field in fields and is_sure) or re.fullmatch(_STORAGE, code.reader.path(call.func)):
            yield call

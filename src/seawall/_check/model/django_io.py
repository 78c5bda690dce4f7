"""Django's cache and file storage, whose plain methods wait for a server if the settings name one."""

import ast
import re
from collections.abc import Iterator
from typing import NamedTuple

from seawall._check.model.codebase import Codebase
from seawall._check.model.syntax import last_name, parent, receiver

_CACHE_METHODS = ("get", "set", "add", "delete", "touch", "incr", "decr", "has_key", "get_or_set", "clear")
_CACHE_METHODS_FOR_MANY = ("get_many", "set_many", "delete_many")
_FILE_METHODS = ("open", "read", "readlines", "chunks", "save", "delete", "exists", "listdir", "size")
_CACHE = r"django\.core\.cache\.(cache|caches\[\])\.\w+"
_STORAGE = r"django\.core\.files\.storage\.(default_storage|storages\[\])\.\w+"
_REMOTE_CACHE = r"RedisCache|\.memcached\.|DatabaseCache|ValkeyCache"
_REMOTE_STORAGE = r"storages\.backends\.|minio_storage"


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
    declared = map(parent, code.calls_named("FileField", "ImageField"))
    fields = {last_name(each.targets[0]) for each in declared if isinstance(each, ast.Assign)} - {"file"}
    for call in code.calls_named(*_FILE_METHODS):
        is_field = isinstance(target := receiver(call), ast.Attribute) and target.attr in fields
        if is_field or re.fullmatch(_STORAGE, code.reader.path(call.func)):
            yield call, Access("Django's storage", code.anywhere(_REMOTE_STORAGE))

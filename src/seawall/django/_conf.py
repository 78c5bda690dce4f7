"""Reads the `SEAWALL` setting. A key that is not known is an error, or a misspelt limit would be no limit."""

import difflib
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from typing import Any

from django.conf import settings
from django.core.exceptions import ImproperlyConfigured
from django.db import DEFAULT_DB_ALIAS, connections
from django.utils.module_loading import import_string

from seawall._server.admission import AdmissionOptions
from seawall._util import validation

ADMISSION = tuple(name.upper() for name in AdmissionOptions.__annotations__)
STORE = ("LEASE", "SOURCE", "MAX_BYTES", "KEEP_MARKS", "KEEP_SAGAS")
_KEYS = (
    *(*ADMISSION, "TRUSTED_PROXIES", "HEALTH", "DRAIN_FOR", "MARK_STARTED", "DATABASES"),
    *(*STORE, "STORE_DATABASE", "CELERY", "EMAIL_BACKEND"),
)
# These may be dotted paths, since `settings.py` cannot import code that uses models.
_IMPORTABLE = ("KEY", "PRIORITY", "HEALTH", "CELERY")
_TASK_BACKEND, _EMAIL_BACKEND = "seawall.django.tasks.Backend", "seawall.django.mail.EmailBackend"


@cache
def given() -> Mapping[str, Any]:
    values = getattr(settings, "SEAWALL", {})
    if not isinstance(values, Mapping):
        raise ImproperlyConfigured(f'SEAWALL must be a dict such as {{"TIMEOUT": 2.0}}, not a {type(values).__name__}')
    for key in values:
        check_known(key, _KEYS, "SEAWALL has the unknown key")
    return values


def get(key: str, default: object = None) -> Any:
    value = given().get(key, default)
    if key not in _IMPORTABLE or not isinstance(value, str):
        return value
    try:
        return import_string(value.replace(":", "."))
    except ImportError as error:
        raise ImproperlyConfigured(f"SEAWALL[{key!r}] names {value!r}, which cannot be imported: {error}") from error


def arguments(keys: Collection[str]) -> dict[str, Any]:
    """Those of the keys that are set, as the keyword arguments that they are named after."""
    return {key.lower(): get(key) for key in keys if key in given()}


def observes_only() -> bool:
    with translating_errors():
        return validation.flag("OBSERVE_ONLY", get("OBSERVE_ONLY", False))


def store_alias() -> str:
    alias: str = get("STORE_DATABASE", DEFAULT_DB_ALIAS)
    check_known(alias, list(connections), "SEAWALL['STORE_DATABASE'] names the unknown database")
    return alias


def task_backends() -> list[str]:
    """The aliases in `TASKS` that run on the store."""
    return [alias for alias, each in getattr(settings, "TASKS", {}).items() if each.get("BACKEND") == _TASK_BACKEND]


def sends_mail() -> bool:
    if mailers := getattr(settings, "MAILERS", None):
        return any(each.get("BACKEND") == _EMAIL_BACKEND for each in mailers.values())
    return bool(settings.is_overridden("EMAIL_BACKEND") and settings.EMAIL_BACKEND == _EMAIL_BACKEND)


def check_known(name: object, known: Collection[str], complaint: str) -> None:
    if name not in known:
        by_upper_case = {each.upper(): each for each in known}
        close = difflib.get_close_matches(str(name).upper(), by_upper_case, n=1)
        advice = f"did you mean {by_upper_case[close[0]]!r}?" if close else f"the known ones are {', '.join(known)}"
        raise ImproperlyConfigured(f"{complaint} {name!r}: {advice}")


@contextmanager
def translating_errors() -> Iterator[None]:
    """Report a bad argument inside the block as a mistake in the `SEAWALL` setting."""
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ImproperlyConfigured(f"SEAWALL: {error}") from error

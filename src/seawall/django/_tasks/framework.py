"""The tasks framework: Django's own from 6.0 on, and before that its backport, which has the same names."""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

import django
from django.core.exceptions import ImproperlyConfigured

_IS_BUILT_IN = django.VERSION >= (6, 0)
_PACKAGE = "django.tasks" if _IS_BUILT_IN else "django_tasks"

if not (_IS_BUILT_IN or find_spec(_PACKAGE)):
    raise ImproperlyConfigured(
        "seawall.django.tasks.Backend needs django.tasks, which came with Django 6.0. "
        f"This is {django.get_version()}: upgrade Django, or install its backport, django-tasks"
    )

base: Any = import_module(f"{_PACKAGE}.base")
backends: Any = import_module(f"{_PACKAGE}.backends.base")
exceptions: Any = import_module(f"{_PACKAGE}.exceptions")
signals: Any = import_module(f"{_PACKAGE}.signals")
task_backends: Any = import_module(_PACKAGE).task_backends
normalize_json: Any = import_module("django.utils.json" if _IS_BUILT_IN else "django_tasks.utils").normalize_json

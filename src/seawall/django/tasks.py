"""`TASKS = {"default": {"BACKEND": "seawall.django.tasks.Backend"}}` runs Django's tasks on the store.

Celery imports the `tasks` module of every installed app, so importing this one must need nothing.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from seawall.django._tasks.backend import Backend as Backend

__all__: list[str] = []


def __getattr__(name: str) -> object:
    if name == "Backend":
        return import_module("seawall.django._tasks.backend").Backend
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

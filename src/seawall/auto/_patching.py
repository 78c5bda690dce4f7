"""Replaces attributes of other libraries, and remembers what was there so that a test can put it back."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

Function = Callable[..., Any]

_INHERITED = object()
_undo_steps: list[Callable[[], object]] = []


def replace(owner: Any, name: str, value: object) -> None:
    before = vars(owner).get(name, _INHERITED)
    setattr(owner, name, value)
    on_undo(lambda: delattr(owner, name) if before is _INHERITED else setattr(owner, name, before))


def wrap(owner: Any, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """Replace a function or method with `make_wrapper(original)`, which keeps the original's name and signature."""
    original = getattr(owner, name)
    wrapper = functools.wraps(original)(make_wrapper(original))
    if isinstance(owner, ModuleType):
        stand_in(owner, name, wrapper)
    else:
        replace(owner, name, wrapper)


def stand_in(module: ModuleType, name: str, ours: Any) -> None:
    """Replace a module's class or function with ours, and name ours after that place, where pickle looks for it."""
    ours.__module__, ours.__qualname__ = module.__name__, name
    replace(module, name, ours)


def on_undo(step: Callable[[], object]) -> None:
    _undo_steps.append(step)


def undo() -> None:
    while _undo_steps:
        _undo_steps.pop()()

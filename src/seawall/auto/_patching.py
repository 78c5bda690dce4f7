"""Replaces attributes of other libraries, and remembers what was there so that a test can put it back."""

import functools
from collections.abc import Callable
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
    replace(owner, name, functools.wraps(original)(make_wrapper(original)))


def on_undo(step: Callable[[], object]) -> None:
    _undo_steps.append(step)


def undo() -> None:
    while _undo_steps:
        _undo_steps.pop()()

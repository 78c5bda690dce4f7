"""Prepares a command so that each Python process that it starts installs Seawall's hooks."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_HOOKS_VARIABLE = "SEAWALL_STARTUP_HOOKS"

_PYTHON = re.compile(r"(python|pypy)[\d.]*t?(\.exe)?")
_BLOCKING_FLAGS = {"I": "ignores PYTHONPATH", "E": "ignores PYTHONPATH", "S": "skips sitecustomize"}


class CannotStart(Exception):
    """The command does not exist, or would run without the hooks."""


def environment(hook_module: str, base: Mapping[str, str]) -> dict[str, str]:
    """A copy of `base` under which Python calls `install()` of `hook_module`, after any hooks that `base` names.

    `hook_module` is the full name of a module or package of Seawall's. It may import the standard library, its own
    submodules and `seawall._startup`, in the form `from seawall._startup.import_hooks import when_imported`.
    """
    folders = base["PYTHONPATH"].split(os.pathsep) if base.get("PYTHONPATH") else []
    hooks = [*base.get(_HOOKS_VARIABLE, "").split(), hook_module]
    return {
        **base,
        "PYTHONPATH": os.pathsep.join(dict.fromkeys([SITE_FOLDER, *folders])),
        _HOOKS_VARIABLE: " ".join(dict.fromkeys(hooks)),
        # A command that takes this process's place is known by its id, and stops if its Python is too old.
        "SEAWALL_STARTUP_PID": str(os.getpid()),
    }


def check_command(command: Sequence[str]) -> None:
    """Raise `CannotStart` if the program is missing, or if its arguments or its `#!` line switch the hooks off.

    This cannot see inside a shell script, so the caller must still check that the hooks reported in.
    """
    program = shutil.which(command[0])
    if program is None:
        raise CannotStart(f"{command[0]} was not found, or is not executable.")
    if flag := _blocking_flag(command):
        raise CannotStart(f"Python's -{flag} option {_BLOCKING_FLAGS[flag]}, so Seawall cannot get in. Leave it out.")
    if flag := _blocking_flag(_interpreter_line(program)):
        raise CannotStart(
            f"{program} starts Python with -{flag}, which {_BLOCKING_FLAGS[flag]}, so Seawall cannot get in. "
            f"Start it as `python {program}`."
        )


def is_python(program: str) -> bool:
    """Whether the program is Python, or a script whose `#!` line names it."""
    path = shutil.which(program) or program
    return any(_PYTHON.fullmatch(Path(word).name) for word in [path, *_interpreter_line(path)])


def _interpreter_line(program: str) -> list[str]:
    try:
        with open(program, "rb") as file:
            line = file.readline(512)
    except OSError:
        # A program may be executable and not readable.
        return []
    return os.fsdecode(line[2:]).split() if line.startswith(b"#!") else []


def _blocking_flag(words: Sequence[str]) -> str | None:
    """The first option, given to the first Python among `words`, that keeps `sitecustomize` from loading."""
    remaining = iter(words)
    if not any(_PYTHON.fullmatch(Path(word).name) for word in remaining):
        return None
    for word in remaining:
        if not word.startswith("-") or word.startswith("--"):
            return None
        for position, letter in enumerate(word[1:], start=2):
            if letter in _BLOCKING_FLAGS:
                return letter
            if letter in "cm":
                return None
            if letter in "WX":
                # The rest of this word, or else the next word, is the option's value.
                if position == len(word):
                    next(remaining, None)
                break
    return None

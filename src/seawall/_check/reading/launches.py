"""The commands that start a service under `seawall run`, in Procfiles, Dockerfiles, manifests, units and scripts."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_COMMENT = re.compile(r"(?m)(^|\s)#.*|^\s*;.*")
_JOINS = re.compile(r"\\\n|,\s*\n|\n\s*(?:- |args:|CMD\b|(?=--))")
_COMMAND = re.compile(r"\bseawall +run +(.{0,1000})")


@dataclass(frozen=True)
class Launch:
    file: Path
    seconds: float | None
    """None where the timeout is a variable."""
    command: str


def launches_in(file: Path, text: str) -> Iterator[Launch]:
    """A command may be one line, or a list of words in JSON or YAML. One that only observes protects nothing."""
    if "seawall" not in text:
        return
    plain = re.sub(r"""[][,"'\t]""", " ", _JOINS.sub(" ", _COMMENT.sub("", text)))
    for found in _COMMAND.finditer(plain):
        options, _, command = f" {found[1]} ".partition(" -- ")
        timeout = re.search(r"--timeout[ =]+(?:(\d+(?:\.\d+)?)(ms|s)? |\S)", options)
        if timeout and "--observe-only" not in options:
            seconds = float(timeout[1]) / (1000 if timeout[2] == "ms" else 1) if timeout[1] else None
            yield Launch(file, seconds, " ".join(command.split()))

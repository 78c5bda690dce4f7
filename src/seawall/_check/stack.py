"""The team's stack, from `.msskills/stack.md`, so that advice names their library and never invents one."""

import re
import tomllib
from dataclasses import dataclass, field
from functools import cache
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

from seawall._check import CannotCheck
from seawall._check.reading.sources import Unreadable, read_pasted
from seawall._check.standards import sections_of

_NOT_CHOSEN = re.compile(r"(none|unknown|n/a|tbd)\b.*|[-?\N{EM DASH}\N{EN DASH}]*", re.IGNORECASE)
_MESSAGING_RULES = ("idempotent-consumer", "dead-letter", "dual-write", "fire-and-forget")
_MESH_RULES = ("timeout", "nested-retry", "retry-budget", "breaker", "isolation")


@dataclass(frozen=True)
class Stack:
    rows: dict[tuple[str, str], str] = field(default_factory=dict)

    def advice(self, rule: str, behaviour: str) -> str:
        """The behaviour that is wanted, then how this team gets it."""
        library, outbox = self.rows.get(("resilience", "library")), self.rows.get(("messaging", "outbox mechanism"))
        broker = self.rows.get(("messaging", "broker"))
        parts = [behaviour]
        if rule in _MESSAGING_RULES:
            named = [self._idiom(rule, value) for value in (broker, outbox) if value]
            wanted = outbox if rule == "dual-write" else broker or outbox
            parts += [*named, *([] if wanted else ["The choice of library is open."])]
        elif library:
            place = self.rows.get(("resilience", "applied at"))
            parts += [self._idiom(rule, library), *([f"Your team applies this at: {place}."] if place else [])]
        else:
            parts.append("The choice of library is open.")
        if rule in _MESH_RULES and (mesh := self.rows.get(("resilience", "service mesh"))):
            parts.append(f"Your mesh, {mesh}, may do this too: keep it in one layer.")
        return " ".join(parts)

    def _idiom(self, rule: str, value: str) -> str:
        known = [idioms[rule] for name, idioms in _idioms().items() if rule in idioms and name in value.lower()]
        return f"With {value}: {' '.join(known)}" if known else f"Your stack has {value}."


@cache
def _idioms() -> dict[str, dict[str, str]]:
    return tomllib.loads((files("seawall._check") / "data" / "idioms.toml").read_text(encoding="utf-8"))


def read_stack(root: Path) -> Stack:
    file = root / ".msskills" / "stack.md"
    if not file.is_file():
        return Stack()
    try:
        sections = sections_of(re.sub(r"(?m)^#{1,6}(?= )", "##", read_pasted(file)), file.name)
    except Unreadable as error:
        raise CannotCheck(f"{file}: {error}") from error
    rows = {}
    for section in sections:
        for aspect, value, *_ in (row for row in _rows(section.text) if len(row) > 1):
            if not _NOT_CHOSEN.fullmatch(value):
                rows[section.key.split(" ")[0], aspect.casefold()] = value
    return Stack(rows)


def _rows(markdown: str) -> list[list[str]]:
    rows: list[list[str]] = []
    tokens = MarkdownIt().enable("table").parse(markdown)
    for token, inside in pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "td_open":
            rows[-1].append("".join(part.content for part in inside.children or []).strip())
    return rows

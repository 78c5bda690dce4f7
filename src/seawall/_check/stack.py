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
from seawall._check.masking import masked
from seawall._check.reading.sources import Unreadable, read_pasted
from seawall._check.standards import sections_of

_NOT_CHOSEN = re.compile(r"(none|nothing|unknown|n/a|tbd)\b.*|[-?\N{EM DASH}\N{EN DASH}]*", re.IGNORECASE)
_GONE = (
    r"remov\w+|dropp?\w*|deprecated|retired|banned|forbidden|abandoned|uninstalled|replac\w+|former\w*|previous\w*"
    r"|legacy|was|used to|stopped|avoid|never|not|no|don't|without|instead|away|phas\w+ out|rid of|gone"
)
_SUCCESSOR = re.compile(
    r".*(?:\bfrom .+? to|\b(?:replac|swapp|supersed)\w+ (?:.+? )?(?:with|by|for)"
    r"|in favou?r of|->|\N{RIGHTWARDS ARROW}) ?(.+)",
    re.IGNORECASE,
)
_CLAUSE_END = re.compile(
    r"[,;()]|\. | [-\N{EN DASH}\N{EM DASH}] | but |(?<=\w) (?=instead of|rather than|replac\w+ \w)", re.IGNORECASE
)
_ABOUT_THE_LAST = re.compile(
    r"((is|it|we|now|being|to be|since|do) )*"
    rf"(?!(instead|replac\w+|not|no|never|was|without) (?!longer|use|in |any|remov))({_GONE})\b"
)
"""A remark such as `(removed in May)`, as against `(replaces our own kit)`."""
_MOST_CHARACTERS = 300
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
        words = re.findall(r"[a-z\d]+", re.sub(r"(exponential|with|and) backoff", "", value.lower()))
        named = [idioms for name, idioms in _idioms().items() if any(name in word for word in words)]
        known = [idioms[rule] for idioms in named if rule in idioms]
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
    rows: dict[tuple[str, str], str] = {}
    for section in sections:
        for aspect, value, *notes in (row for row in _rows(section.text) if len(row) > 1):
            is_gone = any(re.fullmatch(_GONE, note.lower()) for note in notes)
            if not is_gone and not _NOT_CHOSEN.fullmatch(value := _in_use(value[:_MOST_CHARACTERS])):
                key = section.key.split(" ")[0], aspect.casefold()
                rows[key] = masked(f"{rows[key]}, {value}" if key in rows else value)
    return Stack(rows)


def _in_use(value: str) -> str:
    """The value without what it names as removed: `stamina` for `stamina (we dropped tenacity)`."""
    clauses = [clause.strip(" .") for clause in _CLAUSE_END.split(value) if clause.strip(" .")]
    if successor := _SUCCESSOR.fullmatch(value):
        return _in_use(successor[1].strip(" )"))
    kept: list[str] = []
    is_after_gone = False
    for clause in clauses:
        if not re.search(rf"\b({_GONE}|rather than)\b", clause.lower()):
            if not is_after_gone or re.search(r"\b(now|use[sd]?|using)\b", clause.lower()):
                kept.append(clause)
            continue
        names_one = any(name in clause.lower() for name in _idioms())
        if kept and not names_one and _ABOUT_THE_LAST.match(clause.lower()):
            kept.pop()
        is_after_gone = names_one and f"{clause}," in value  # As in `we removed tenacity, backoff and stamina`.
    return value if kept == clauses else ", ".join(kept)


def _rows(markdown: str) -> list[list[str]]:
    rows: list[list[str]] = []
    tokens = MarkdownIt().enable("table").parse(re.sub(r"~~[^~|\n]+~~", "", markdown))
    for token, inside in pairwise(tokens):
        if token.type == "tr_open":
            rows.append([])
        elif token.type == "td_open":
            parts = (part.content for part in inside.children or [] if part.type != "html_inline")
            rows[-1].append("".join(parts).strip())
    return rows

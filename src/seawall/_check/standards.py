"""A team's own standards, laid over ours or in place of them, and the numbers that they set for the rules."""

import re
from dataclasses import dataclass, field, replace
from importlib.resources import files
from itertools import pairwise
from pathlib import Path

import frontmatter
import yaml
from frontmatter.default_handlers import YAMLHandler
from markdown_it import MarkdownIt

from seawall._check import CannotCheck
from seawall._check.reading.sources import Unreadable, cause_of, read_pasted

DEFAULTS = "Seawall's defaults"
_SETTING = re.compile(
    r"^[-*+|>\d. \t]{0,20}(most attempts|max(?:imum)? attempts|longest timeout|max(?:imum)? timeout|retryable statuses)"
    r"[ \t]*[:=|][ \t]*([^|\n]+)",
    re.IGNORECASE | re.MULTILINE,
)
_DURATION = re.compile(r"(\d+(?:\.\d+)?) ?(ms|milliseconds?|s|secs?|seconds?|m|mins?|minutes?|)(?![\w,]|\.\d| \w)")


@dataclass(frozen=True)
class Section:
    heading: str
    text: str
    origin: str

    @property
    def key(self) -> str:
        """`1. Timeouts` and `timeouts` are one heading."""
        bare = re.sub(r"^\d+(\.\d+)*[.):]?\s+", "", self.heading.strip("*_` "))
        return " ".join(bare.replace("&", "and").casefold().split())


@dataclass(frozen=True)
class Numbers:
    most_attempts: int = 10
    longest_timeout: float = 30
    retryable_statuses: frozenset[int] = frozenset({408, 425, 429, 500, 502, 503, 504})
    set_by_team: frozenset[str] = frozenset()
    """To exceed the team's own number is a defect; to exceed ours only asks for a review."""


@dataclass
class Standards:
    sections: list[Section]
    mode: str = "defaults"
    numbers: Numbers = Numbers()
    warnings: list[str] = field(default_factory=list)

    def section(self, heading: str) -> Section | None:
        key = Section(heading, "", "").key
        return next((section for section in self.sections if section.key == key), None)


def sections_of(markdown: str, origin: str) -> list[Section]:
    """The `##` sections. What comes before the first has an empty heading."""
    lines, tokens = markdown.split("\n"), MarkdownIt().parse(markdown)
    marks = [("", 0, 0)]
    for token, title in pairwise(tokens):
        if token.type == "heading_open" and token.tag == "h2" and token.level == 0 and token.map:
            marks.append((title.content, token.map[0], token.map[1]))
    ends = [first for _, first, _ in marks[1:]] + [len(lines)]
    found = [
        Section(h, "\n".join(lines[body:end]).strip(), origin) for (h, _, body), end in zip(marks, ends, strict=True)
    ]
    return [section for section in found if section.heading or section.text]


def resolve_standards(root: Path) -> Standards:
    ours = sections_of((files("seawall._check") / "data" / "standards.md").read_text(encoding="utf-8"), DEFAULTS)
    named = _configured_path(root / ".msskills" / "config.yaml")
    if named is None:
        return Standards(ours)
    file = root / named.replace("\\", "/")
    if not file.resolve().is_relative_to(root.resolve()):  # Or a checked repository could print any file of ours.
        return Standards(ours, warnings=[f"the standards file {named} is outside the repository; the defaults apply"])
    if not file.is_file():
        return Standards(ours, warnings=[f"the standards file {named} is missing; the defaults apply"])
    try:
        metadata, content = frontmatter.parse(read_pasted(file), handler=YAMLHandler())
    except (Unreadable, yaml.YAMLError, ValueError, RecursionError) as error:
        raise CannotCheck(f"{file}: {cause_of(error)}") from error
    mode = str(metadata.get("mode") or "overlay").strip().lower()
    if mode not in ("overlay", "override"):
        raise CannotCheck(f"{file}: mode is {mode!r}; it must be overlay or override")
    theirs = sections_of(content, named)
    merged = {section.key: section for section in (ours if mode == "overlay" else [])}
    for section in theirs:
        if (earlier := merged.get(section.key)) and earlier.origin == named:
            section = replace(earlier, text=f"{earlier.text}\n\n{section.text}")
        merged[section.key] = section
    return Standards(sorted(merged.values(), key=lambda each: bool(each.heading)), mode, _numbers(theirs))


def _configured_path(config: Path) -> str | None:
    if not config.is_file():
        return None
    try:
        document = yaml.safe_load(read_pasted(config))
    except (Unreadable, yaml.YAMLError, ValueError, RecursionError) as error:
        raise CannotCheck(f"{config}: {cause_of(error)}") from error
    match document:
        case {"paths": {"resilience": str(named)}}:
            return named.strip() or None
        case {"paths": {"resilience": other}} if other is not None:
            raise CannotCheck(f"{config}: paths.resilience must be the path of a Markdown file")
    return None


def _numbers(sections: list[Section]) -> Numbers:
    numbers = Numbers()
    for section in sections:
        for name, value in _SETTING.findall(re.sub(r"[*`]", "", section.text).replace("_", " ")):
            where = f"{section.origin}, under {section.heading!r}: {name} is {value.strip()!r}"
            numbers = _with(numbers, name.lower().split()[-1], value.strip().lower(), where)
    return numbers


def _with(numbers: Numbers, name: str, value: str, where: str) -> Numbers:
    numbers = replace(numbers, set_by_team=numbers.set_by_team | {name})
    if name == "attempts":
        if not (count := re.match(r"[1-9]\d{0,8}(?![.,]?\d)", value)):
            raise CannotCheck(f"{where}; write a whole number, such as 3")
        return replace(numbers, most_attempts=int(count[0]))
    if name == "timeout":
        if not (duration := _DURATION.match(re.sub(r"(?<=[a-z])[ ,].*", "", value))) or not float(duration[1]):
            raise CannotCheck(f"{where}; write a duration, such as 500 ms or 2.5 s")
        unit = 0.001 if duration[2].startswith(("ms", "mil")) else 60 if duration[2].startswith("m") else 1
        return replace(numbers, longest_timeout=float(duration[1]) * unit)
    statuses: set[int] = set()
    for first, last in re.findall(r"\b([1-5](?:\d\d|xx))(?: ?[-\N{EN DASH}] ?([1-5]\d\d))?\b", value):
        statuses.update(range(int(first.replace("x", "0")), int(last or first.replace("x", "9")) + 1))
    if not statuses and value != "none":
        raise CannotCheck(f"{where}; write HTTP statuses, such as 429, 502-504")
    return replace(numbers, retryable_statuses=frozenset(statuses))

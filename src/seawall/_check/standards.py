"""A team's own standards, laid over ours or in place of them."""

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
from seawall._check.team_numbers import Numbers, read_numbers

DEFAULTS = "Seawall's defaults"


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


@dataclass
class Standards:
    sections: list[Section]
    mode: str = "defaults"
    numbers: Numbers = field(default_factory=Numbers)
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
    named = _configured_path(root / ".msskills")
    if named is None:
        return Standards(ours)
    file = root / named.replace("\\", "/")
    if not file.resolve().is_relative_to(root.resolve()):  # Or a checked repository could print any file of ours.
        return Standards(ours, warnings=[f"the standards file {named} is outside the repository; the defaults apply"])
    if not file.is_file():
        return Standards(ours, warnings=[f"the standards file {named} is missing; the defaults apply"])
    try:
        text = read_pasted(file)
        metadata, content = frontmatter.parse(text, handler=YAMLHandler())
    except (Unreadable, yaml.YAMLError, ValueError, RecursionError) as error:
        raise CannotCheck(f"{file}: {cause_of(error)}") from error
    mode = str(_by_lower_key(metadata).get("mode") or "overlay").strip().lower()
    if mode not in ("overlay", "override"):
        raise CannotCheck(f"{file}: mode is {mode!r}; it must be overlay or override")
    theirs = sections_of(content, named)
    merged = {section.key: section for section in (ours if mode == "overlay" else [])}
    for section in theirs:
        if (earlier := merged.get(section.key)) and earlier.origin == named:
            section = replace(earlier, text=f"{earlier.text}\n\n{section.text}")
        merged[section.key] = section
    standards = Standards(sorted(merged.values(), key=lambda each: bool(each.heading)), mode)
    standards.numbers = read_numbers(text, named, standards.warnings)
    return standards


def _configured_path(folder: Path) -> str | None:
    named = {path for name in ("config.yaml", "config.yml") if (path := _path_in(folder / name))}
    if len(named) > 1:
        raise CannotCheck(f"{folder}: config.yaml and config.yml name different standards; keep one of them")
    return next(iter(named), None)


def _path_in(config: Path) -> str | None:
    if not config.is_file():
        return None
    try:
        document = _by_lower_key(yaml.safe_load(read_pasted(config)))
    except (Unreadable, yaml.YAMLError, ValueError, RecursionError) as error:
        raise CannotCheck(f"{config}: {cause_of(error)}") from error
    named = _by_lower_key(document.get("paths")).get("resilience")
    if isinstance(named, str):
        return named.strip() or None
    if named is not None:
        raise CannotCheck(f"{config}: paths.resilience must be the path of a Markdown file")
    for number, line in enumerate(read_pasted(config).split("\n"), 1):
        if re.match(r"(?i)[^#]{0,40}\bresilience\W{1,5}[^#]{1,300}\.md\b", line):
            raise CannotCheck(f"{config}: line {number}: write `resilience: FILE`, indented on a line below `paths:`")
    return None


def _by_lower_key(mapping: object) -> dict[str, object]:
    return {str(key).lower(): value for key, value in mapping.items()} if isinstance(mapping, dict) else {}

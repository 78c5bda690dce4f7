"""A standards document as a list of statements, each with all that continues it and all that heads it.

A reader takes a wrapped line, a nested bullet and a table's row as one statement, so they are joined here.
`team_numbers` then reads the value, and `remarks` judges the rest.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from markdown_it import MarkdownIt
from markdown_it.tree import SyntaxTreeNode

MOST = r"(?:most|max(?:imum|\.)?)(?: (?:number|no\.) of| total| allowed)?"
NAMES = {
    "attempts": rf"{MOST} ?(?:attempts|tries)|total attempts|attempts? limit|attempts",
    "retries": rf"{MOST} ?retr(?:ies|y count)|retry (?:limit|count)|(?:number of )?retries",
    "retry attempts": rf"(?:{MOST} ?)?retry attempts",
    "timeout": rf"(?:longest|{MOST})(?: allowed| request| call)? ?time[ -]?outs?"
    r"|timeout (?:limit|ceiling|cap|max|\(max(?:imum)?\))",
    "refused": r"(?:non|not|never)[ -]?retr(?:y|i)able(?: http)?(?: status(?:es)?)?(?: codes)?"
    r"|(?:never|do not|don't) retry(?: on)?|no retries on",
    "statuses": r"retr(?:y|i)(?:able)?(?: on)?(?: http)? (?:status(?:es| codes?)?|codes)|statuses to retry"
    r"|retry (?:only )?on(?: only)?|retryable(?: errors)?",
}
_NAME = "|".join(f"(?:{pattern})" for pattern in NAMES.values())
SETTING = re.compile(
    rf"(?P<before>.*?)\b(?P<name>{_NAME})(?!\w)(?P<scope>[^:=|]{{0,60}}?) ?(?:[:=|]| -(?= ?\d))(?P<value>.*)"
)
_NEXT_SETTING = re.compile(rf"(?<=[.;,]) (?=(?:{_NAME}) ?[:=])")
_GOES_ON = re.compile(
    r"((and|or|also|plus|never|not) )?(http )?[1-5](\d\d|\dx|xx)\b(?! ?(ms|s)\b)|(but|except|unless)\b"
    r"|only( (for|on|if|when|with|in)\b|( \S+){1,2}$)"
)
"""How a bullet begins that goes on with the statement before it."""
_INTRODUCES = r"\b(these|this section|the following|below)\b|^for (?!(all|any|every|each|example|more|details)\b)"
_EXPLAINS = r"why|reason(s|ing)?|rationale|justification"
_RECORDS = r"owners?|source|since|date|reference|link|ticket|adr|confidence|authors?|(last )?(updated|reviewed)"
_LEAD = re.compile(r"(?:[-*+|>#\N{BULLET} ]|\d+[.)](?= )|\[[ x]\])*")
_HIDDEN = re.compile(r"(`[^`\n]*`)|<!--.*?(?:-->|\Z)|~~[^~\n]+~~|<(del|s)>[^<]*</\2>", re.DOTALL)
_PLAIN = str.maketrans({"*": "", "`": "", '"': "", "_": " ", "\\": "", "\N{RIGHT SINGLE QUOTATION MARK}": "'"})
_DASHES = "[\N{HYPHEN}-\N{EM DASH}\N{MINUS SIGN}]"
_LISTS = ("bullet_list", "ordered_list")
_MOST_COLUMNS = 1000
_BOLD = 7
"""How deep a line in bold stands, where a heading's depth is its level."""


@dataclass(frozen=True)
class Statement:
    line: int
    text: str
    """In plain lower case."""
    headings: tuple[str, ...] = ()
    """Headings, a label such as `For batch jobs:`, the items that it is inside, and its table's other labels."""
    row: tuple[str, ...] = ()
    """Those of the headings that are cells of its own row, and so say what the row is about."""
    title: str = ""
    """The heading that all of the document stands under."""
    covering: frozenset[str] = frozenset()
    """The headings that stand over every setting in the document."""


def statements(markdown: str) -> Iterator[Statement]:
    """What a reader sees as text, so without comments, code blocks and what is struck out."""
    lines = markdown.split("\n")
    if front := re.match(r"\s*---+ *\n(.*?\n)---+ *(?=\n|\Z)", markdown, re.DOTALL):
        count = front[0].count("\n") + 1
        yield from (Statement(number, _plain(line)) for number, line in enumerate(lines[:count], 1))
        lines[:count] = [""] * count
    parser = MarkdownIt().enable("table")
    for token in parser.parse("\n".join(lines)):
        if token.map and (token.type in ("fence", "code_block") or token.content.lower().startswith("<pre")):
            first, after = token.map
            indent = re.match(r"[ >]*" if token.type == "fence" else "", lines[first])
            lines[first:after] = [f"{indent[0] if indent else ''}***", *[""] * (after - first - 1)]
    visible = _HIDDEN.sub(lambda match: match[1] or "\n" * match[0].count("\n"), "\n".join(lines))
    for statement in _in_sections(SyntaxTreeNode(parser.parse(visible)).children):
        parts = _NEXT_SETTING.split(statement.text[:_MOST_COLUMNS])
        is_several = all(SETTING.match(part) for part in parts)
        yield from (replace(statement, text=part) for part in (parts if is_several else [" ".join(parts)]))


def _plain(text: str) -> str:
    text = re.sub(r"(?<!\S):[a-z_]{3,30}:(?!\S)", "", text)  # An emoji, as in `:warning:`.
    text = re.sub(r"\[([^][\n]*)\]\([^()\n]*\)", r"\1", text[:_MOST_COLUMNS].lower())  # A link reads as its text.
    if text.replace("**", "").count("*") == 1:
        text = re.sub(r"(?<=[\ds])\\?\*(?![*\w])", " (footnote)", text)
    text = re.sub(r"</?[a-z]\w*( [^<>]*)?/?>", " ", re.sub(r"</t[dh]>", "|", text))
    return _LEAD.sub("", " ".join(re.sub(_DASHES, "-", text).translate(_PLAIN).split()), count=1)


def _written(node: SyntaxTreeNode) -> str:
    return node.content if node.type == "html_block" else "".join(each.content for each in node.children)


def _line(node: SyntaxTreeNode) -> int:
    return node.map[0] + 1 if node.map else 0


def _depth(block: SyntaxTreeNode) -> int:
    """Zero for a block that is no heading."""
    if block.type == "heading":
        return int(block.tag[1])
    is_bold = block.type == "paragraph" and re.fullmatch(r"(\*\*|__)[^*\n]+\1:?", _written(block))
    return _BOLD if is_bold and not SETTING.match(_plain(_written(block))) else 0


def _in_sections(blocks: Sequence[SyntaxTreeNode]) -> Iterator[Statement]:
    starts = [position for position, block in enumerate(blocks) if _depth(block)]
    found = _in_blocks(blocks[: starts[0]] if starts else blocks, ())
    above: list[tuple[int, str]] = []
    for first, after in zip(starts, [*starts[1:], len(blocks)], strict=False):
        depth, text = _depth(blocks[first]), _plain(_written(blocks[first]))
        above = [each for each in above if each[0] < depth]
        heading = Statement(_line(blocks[first]), text, tuple(name for _, name in above))
        if not _has_value(text):
            above.append((depth, text))
        found += _joined([heading, *_in_blocks(blocks[first + 1 : after], tuple(name for _, name in above))])
    has_title = starts and all(_depth(blocks[each]) > _depth(blocks[starts[0]]) for each in starts[1:])
    title = _plain(_written(blocks[starts[0]])) if has_title else ""
    over_each = [frozenset(each.headings) for each in found if _has_value(each.text)]
    covering = frozenset.intersection(*over_each) if over_each else frozenset[str]()
    return (replace(each, title=title, covering=covering) for each in found)


def _has_value(text: str) -> bool:
    return bool((match := SETTING.match(text)) and match["value"].strip())


def _joined(found: list[Statement]) -> list[Statement]:
    """Puts with each setting the statements after it that go on with its value."""
    joined: list[Statement] = []
    for each in found:
        last = joined[-1].text if joined else ""
        is_bare = re.fullmatch(rf"({_NAME}) ?:?", last) is not None
        if SETTING.match(each.text) or not (is_bare or SETTING.match(last)):
            joined.append(each)
        elif is_bare and (_GOES_ON.match(each.text) or re.fullmatch(r"\d[\d.]* ?\w*\.?", each.text)):
            joined[-1] = replace(joined[-1], text=f"{last.rstrip(' :')}: {each.text}")
        elif not is_bare and _GOES_ON.match(each.text):
            joined[-1] = _continued(joined[-1], each.text)
        else:
            joined.append(each)
    return joined


def _continued(statement: Statement, more: str, separator: str = ";") -> Statement:
    is_open = statement.text.endswith((":", ",", ";", ".", " and", " or"))
    return replace(statement, text=f"{statement.text}{'' if is_open else separator} {more}"[:_MOST_COLUMNS])


def _in_blocks(blocks: Sequence[SyntaxTreeNode], headings: tuple[str, ...]) -> list[Statement]:
    found: list[Statement] = []
    label: tuple[str, ...] = ()
    for block in blocks:
        if block.type in ("paragraph", "html_block", "heading"):
            said, label = _in_paragraph(block, headings, label)
            found += said
            continue
        if block.type in _LISTS:
            said = [each for item in block.children for each in _in_item(item, (*headings, *label))]
            is_its_value = bool(found) and found[-1].text.endswith(":")
            found += _with_details(found.pop(), said) if is_its_value else said
        elif block.type == "table":
            found += _in_table(block, (*headings, *label))
        elif block.type == "blockquote":
            found += _in_blocks(block.children, (*headings, *label))
        label = ()
    return _joined(found)


def _in_paragraph(
    block: SyntaxTreeNode, headings: tuple[str, ...], label: tuple[str, ...]
) -> tuple[list[Statement], tuple[str, ...]]:
    """Its statements, and the label of what comes next."""
    found: list[Statement] = []
    prose = ""
    for number, written in enumerate(_written(block).split("\n"), _line(block)):
        if not (text := _plain(written)):
            continue
        if _has_value(text):
            found.append(Statement(number, text, (*headings, *label)))
            prose = ""
        elif re.match(rf"({_RECORDS}): \S", text):
            continue  # It says who wrote the document or when, and heads nothing.
        elif found and SETTING.match(found[-1].text) and not text.endswith(":") and not SETTING.match(text):
            found[-1] = _continued(found[-1], text, "." if re.match(r"\W*[A-Z][a-z]", written) else "")
        else:
            found.append(Statement(number, text, (*headings, *label) if SETTING.match(text) else headings))
            prose = re.split(r"(?<=[.!?]) ", f"{prose} {text}".strip())[-1][-_MOST_COLUMNS:]
            is_label = not prose.endswith((".", "!", "?")) or re.search(_INTRODUCES, prose)
            label = (*found[-1].headings[len(headings) :][:1], prose) if is_label else ()
    return found, label


def _in_item(item: SyntaxTreeNode, headings: tuple[str, ...]) -> list[Statement]:
    own = _in_blocks(item.children[:1], headings)
    if not own:
        return _in_blocks(item.children[1:], headings)
    label = () if _has_value(own[-1].text) else (" ".join(each.text for each in own),)
    return [*own[:-1], *_with_details(own[-1], _in_blocks(item.children[1:], (*headings, *label)))]


def _with_details(statement: Statement, details: list[Statement]) -> list[Statement]:
    """What stands below a setting belongs to it, except for other settings."""
    is_bare = SETTING.match(statement.text) and not _has_value(statement.text)
    if not SETTING.match(statement.text) or (is_bare and any(_has_value(each.text) for each in details)):
        return [statement, *details]
    for each in (each for each in details if not SETTING.match(each.text)):
        statement = _continued(statement, each.text)
    return [statement, *(each for each in details if SETTING.match(each.text))]


def _in_table(table: SyntaxTreeNode, headings: tuple[str, ...]) -> Iterator[Statement]:
    """The names of settings may be down a column, or along the top."""
    written = (row for part in table.children for row in part.children)
    rows = [(_line(row), [_plain(_written(cell)) for cell in row.children]) for row in written]
    titles = rows[0][1]
    if len(titles) > 1 and _is_name(titles[0]) and re.match(r"\d", titles[1]):
        titles = [""] * len(titles)  # The table has no row of titles.
    else:
        yield Statement(rows.pop(0)[0], ", ".join(titles), headings)
    for number, cells in rows:
        kept = [
            (title, f"because {cell}" if re.fullmatch(_EXPLAINS, title) else cell)
            for title, cell in zip(titles, cells, strict=True)
            if cell and not re.fullmatch(_RECORDS, title)
        ]
        named = [(title, cell) for title, cell in kept if _is_name(title) and re.search(r"\d|^none$", cell)]
        others = [(title, cell) for title, cell in kept if (title, cell) not in named]
        at = next((position for position, (_, cell) in enumerate(kept[:-1]) if _is_name(cell)), 0)
        if named:
            row = tuple(cell for _, cell in others if not cell.startswith("because "))
            yield from (Statement(number, f"{title}: {cell}", (*headings, *row), row) for title, cell in named)
        elif kept:
            row, column = tuple(cell for _, cell in kept[:at]), [title for title, _ in kept[at + 1 : at + 2]]
            yield Statement(number, " | ".join(cell for _, cell in kept[at:]), (*headings, *row, *column), row)


def _is_name(cell: str) -> bool:
    return SETTING.match(f"{cell}:") is not None and not _has_value(cell) and len(cell) < 60

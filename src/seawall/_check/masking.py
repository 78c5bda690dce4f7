"""Hides possible secrets in the code that a report quotes, since reports end up in build logs.

No list of names covers every place for a secret. So in Python a string is hidden unless it is known to be worth
showing: a key, an address, or a function's first argument. Patterns then clean what is left, and all other text.
"""

import re
from collections.abc import Iterator
from functools import cache, lru_cache

import tree_sitter_python
from tree_sitter import Language, Node, Query, QueryCursor

from seawall._check.edits import Edit
from seawall._check.reading.newer_syntax import parse_leniently

_NAME = r"(?:pass(?:word|wd|phrase)|pwd|secret\w{0,20}|token|(?:api|access|private).?key|signature|authorization)"


def _patterns(*patterns: str) -> list[re.Pattern[str]]:
    """Each keeps its first group, and hides the rest of its match."""
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


_ANYWHERE = _patterns(
    r"""(://)(?:[^/\s"':]{0,200}:(?!\d{1,5}/)[^\s"']{0,300}|[^/\s"']+)(?=@)""",
    r"""(hooks\.slack\.com/\w{1,20}/|/api/webhooks/)[^"'{}\s]+""",
    rf"""({_NAME}["']?\s{{0,20}}[=:]\s{{0,20}}(?:[rb]?["']|(?=\d)))(?:(?<=["'])[^"'{{}}]+|\d+)""",
    r"""([?&][\w.-]{1,40}=)[^"'{}\s&]+""",
    r"""((?:bearer|["']basic|["']token) )[^"'{}\s]+""",
    r"""(/)(?=[a-z]{0,40}\d)[a-z\d]{20,}""",  # A webhook's address is its secret.
)
_IN_TEXT = _patterns(
    rf"""((?:{_NAME}|\bpass|\bpw|key|\bsig|cookie|session)\w{{0,20}}["']?(?: ?[=:]| is) ?["']?(?:basic |token )?)"""
    r"""[^"'{}\s&;]+""",
    rf"""((?:^|\s)(?:--[\w-]{{0,20}}(?:{_NAME}|key|user|auth|pass)[ =]|-[uapb] ?)["']?)[^"'{{}}\s]+""",
    r"""(\bvalue["']?: ?["']?)[^"'}]+""",  # A probe's header, or a container's variable.
    r"""(\b(?:[sprw]k_(?:live|test)_|sk-|gh[pousr]_|xox[a-z]-|AKIA|whsec_))[\w-]+""",
    r"""((?<![\w+-]))(?=[\w+-]{0,200}?\d[a-z]+\d|[\w+-]{0,200}?[a-z]\d+[a-z])[\w+-]{16,}+(?!\.[a-z])""",
)
_HOLDS_SECRETS = re.compile(
    rb"auth|cookie|key|token|secret|pass|pwd|cred|sign|login|salt|hmac|crypt|b64|cert", re.IGNORECASE
)
_ADDRESS = re.compile(rb"""\w*["']+(\w[\w+.-]*://|(\{[^{}]*\}|%s)?/|(GET|POST|PUT|PATCH|DELETE|HEAD)["'])""")
_LABELS = {"keyword_argument": "name", "assignment": "left", "pair": "key", "default_parameter": "name"}
_MOST_COLUMNS = 2000


def masked(line: str) -> str:
    """For a message, or a line of Python to which `masks` has been applied."""
    return _hide(line, _ANYWHERE)


def masked_text(line: str) -> str:
    """For a line that is not Python."""
    return _hide(_hide(line[:_MOST_COLUMNS], _ANYWHERE), _IN_TEXT)


def _hide(text: str, patterns: list[re.Pattern[str]]) -> str:
    for pattern in patterns:
        text = pattern.sub(r"\1***", text)
    return text


def masks(source: str, first: int, last: int) -> Iterator[Edit]:
    """The edits that hide the secrets on these lines of a Python file."""
    root = _tree(source)
    cursor = QueryCursor(_query())
    cursor.set_point_range((first - 1, 0), (last, 0))
    for kind, nodes in cursor.captures(root).items():
        for node in nodes:
            is_shown = kind == "comment" or (node.parent is not None and _is_shown(node.parent))
            row, column = node.start_point
            for number, part in enumerate(_text(node).split(b"\n"), row + 1):
                if first <= number <= last and (text := part.lstrip()):
                    end = column + len(part)
                    yield Edit(number, end - len(text), end, masked_text(text.decode()) if is_shown else "***")
                column = 0


@lru_cache(maxsize=1)
def _tree(source: str) -> Node:
    return parse_leniently(source)[0]


@cache
def _query() -> Query:
    return Query(Language(tree_sitter_python.language()), "(string_content) @string (comment) @comment")


def _text(node: Node | None) -> bytes:
    return (node and node.text) or b""


def _is_shown(string: Node) -> bool:
    above = string.parent
    if above is None or string.type != "string":
        return False
    if string in (above.child_by_field_name("key"), above.child_by_field_name("subscript")):
        return True
    if any(map(_HOLDS_SECRETS.search, _labels(string))):
        return False
    if _ADDRESS.match(_text(string)):
        return True
    if above.type == "list" and above.named_child(0) == string:  # The name of a command.
        string, above = above, above.parent or above
    if above.type != "argument_list" or above.named_child(0) != string or above.parent is None:
        return False
    function = _text(above.parent.child_by_field_name("function")).rpartition(b".")[2]
    return function.islower() and function != b"format"  # A class is often made from a token.


def _labels(node: Node) -> Iterator[bytes]:
    """The keywords, variables, keys and functions to which this value is given."""
    while (above := node.parent) and above.type not in ("block", "module"):
        if above.type in _LABELS:
            yield _text(above.child_by_field_name(_LABELS[above.type]))[-100:]
        elif above.type == "call" and node.type == "argument_list":
            yield _text(above.child_by_field_name("function"))[-100:].rpartition(b".")[2]
        node = above

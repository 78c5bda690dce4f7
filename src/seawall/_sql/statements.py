"""Reads from the text of SQL what it does to the transaction that it runs in.

This is no parser. It skips comments and quoted text as each database does, splits at semicolons, and looks at the first
words of each statement.
"""

import re
from collections.abc import Iterator
from enum import Flag, auto
from functools import lru_cache

from seawall._sql.functions import may_call_a_writing_function


class Effect(Flag):
    """What some SQL does. A text with several statements has the effects of them all."""

    NONE = 0
    # COMMIT, END or PREPARE TRANSACTION.
    COMMIT = auto()
    # MySQL commits before DDL, and before BEGIN, LOCK TABLES and a few others.
    IMPLICIT_COMMIT = auto()
    # A stored procedure or a compound statement on MySQL, whose body may commit.
    POSSIBLE_COMMIT = auto()
    # Of the transaction, or to a savepoint.
    ROLLBACK = auto()
    # Of a savepoint. On SQLite that commits, if the savepoint began the transaction.
    RELEASE = auto()
    READ = auto()
    # Anything that is not known to be a read.
    WRITE = auto()

    ANY_COMMIT = COMMIT | IMPLICIT_COMMIT | POSSIBLE_COMMIT


_LONGEST_CACHED = 4096
_LONGEST_HEAD = 12

_PLAIN_QUOTES = r"""'[^']*+'?|"[^"]*+"?"""
_ESCAPED_QUOTE = r"'(?:[^'\\]++|\\.)*+'?"
_DOLLAR_QUOTE = r"(?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?:(?P=tag)|\Z)"
_BLOCK_COMMENT = r"/\*.*?(?:\*/|\Z)"
_SKIPPED = {
    "postgresql": rf"--[^\n]*+|{_PLAIN_QUOTES}|(?<![\w$])(?:[eE]{_ESCAPED_QUOTE}|{_DOLLAR_QUOTE})",
    # MySQL runs what is inside `/*! ... */`, so only the opening of such a comment is skipped.
    "mysql": rf"""(?:--(?=\s)|#)[^\n]*+|/\*M?!\d*|{_BLOCK_COMMENT}|{_ESCAPED_QUOTE}|"(?:[^"\\]++|\\.)*+"?|`[^`]*+`?""",
    "sqlite": rf"--[^\n]*+|{_BLOCK_COMMENT}|{_PLAIN_QUOTES}|`[^`]*+`?|\[[^\]]*+\]?",
}
_TOKENS = {name: re.compile(rf"(?s){skip}|(?P<token>\w[\w$]*+|;|/\*)") for name, skip in _SKIPPED.items()}
_NOT_CODE = {name: re.compile(rf"(?s){skip}|/\*") for name, skip in _SKIPPED.items()}
_COMMENT_EDGE = re.compile(r"/\*|\*/")

_MYSQL_IMPLICIT = re.compile(
    r"(?!(?:create|create or replace|drop) temporary\b)"
    r"(?:create|drop|alter|rename|truncate|grant|revoke|lock|unlock|flush|install|uninstall|begin|start|reset"
    r"|(?:analyze|check|optimize|repair)(?: local| no_write_to_binlog)? tables?"
    r"|set password|set\b.* autocommit (?:1|on|true)|cache index|load index)\b"
)
# The first pattern that matches the first words of a statement gives its effect.
_COMMON_RULES = (
    (re.compile(r"(?:xa )?commit\b|prepare transaction\b|end\b"), Effect.COMMIT),
    (re.compile(r"(?:xa )?rollback\b|abort\b"), Effect.ROLLBACK),
    (re.compile(r"release\b"), Effect.RELEASE),
    (re.compile(r"(?:begin|start|savepoint|set|pragma)\b"), Effect.NONE),
    (re.compile(r"(?:select|with|values|table|show|explain|describe|fetch|declare)\b"), Effect.READ),
)
_MYSQL_RULES = (
    (re.compile(r"(?:call|execute|begin not atomic)\b"), Effect.POSSIBLE_COMMIT | Effect.WRITE),
    (_MYSQL_IMPLICIT, Effect.IMPLICIT_COMMIT | Effect.WRITE),
    *_COMMON_RULES,
)
_WRITING_WORDS = frozenset({"insert", "update", "delete", "merge", "into"})


def effect_of(sql: str, dialect: str) -> Effect:
    """What running `sql` does. `dialect` is "postgresql", "mysql" or "sqlite"."""
    return _cached_effect(sql, dialect) if len(sql) <= _LONGEST_CACHED else _effect(sql, dialect)


def _effect(sql: str, dialect: str) -> Effect:
    effect, in_body = Effect.NONE, False
    for words in _statements(sql, dialect):
        if in_body:  # the statements of a trigger or a routine are stored, not run
            in_body = words != ["end"]
            continue
        in_body = words[0] == "create" and "begin" in words and words[-1] != "end"
        head, rules = " ".join(words[:_LONGEST_HEAD]), _MYSQL_RULES if dialect == "mysql" else _COMMON_RULES
        found = next((found for pattern, found in rules if pattern.match(head)), Effect.WRITE)
        effect |= Effect.WRITE if found is Effect.READ and _holds_a_write(words) else found
    if Effect.WRITE not in effect and dialect != "sqlite" and _calls_a_writing_function(sql, dialect):
        return effect & ~Effect.READ | Effect.WRITE
    return effect


_cached_effect = lru_cache(maxsize=1024)(_effect)


def _holds_a_write(words: list[str]) -> bool:
    """As in `WITH gone AS (DELETE ...)` and `SELECT ... INTO`, but not `SELECT ... FOR UPDATE`."""
    return any(word in _WRITING_WORDS and words[at - 1] not in ("for", "key") for at, word in enumerate(words))


def _calls_a_writing_function(sql: str, dialect: str) -> bool:
    """Most queries are cleared by a quick look at their whole text. Only a comment can hide a call from that."""
    head = sql.rpartition("(")[0]  # A tracer's comment at the end hides nothing.
    if not ("--" in head or "/*" in head or "#" in head or may_call_a_writing_function(sql)):
        return False
    return may_call_a_writing_function("".join(_code(sql, dialect)))


def _code(sql: str, dialect: str) -> Iterator[str]:
    """The parts of the text, without comments and without what is between quotes, unless that may be a name."""
    position, search = 0, _NOT_CODE[dialect].search
    while found := search(sql, position):
        yield sql[position : found.start()]
        skipped, position = found[0], found.end()
        if skipped == "/*":
            position = _end_of_nested_comment(sql, position)
        yield skipped.replace("(", " ") if skipped[0] in '"`' else " " if skipped[0] in "-/#" else "''"
    yield sql[position:]


def _statements(sql: str, dialect: str) -> Iterator[list[str]]:
    """The words of each statement, in lower case, without comments and quoted text."""
    words: list[str] = []
    position, search, is_single = 0, _TOKENS[dialect].search, ";" not in sql
    while found := search(sql, position):
        token, position = found["token"], found.end()
        if token == "/*":
            position = _end_of_nested_comment(sql, position)
        elif token == ";":
            if words:
                yield words
            words = []
        elif token:
            words.append(token.lower())
            if is_single and len(words) == 1 and _is_told_by_first_word(words[0], sql):
                break
    if words:
        yield words


def _is_told_by_first_word(word: str, sql: str) -> bool:
    """The commonest statements need no further reading, which matters when one is megabytes long."""
    return word in ("insert", "update", "delete") or (word == "select" and "into" not in sql.lower())


def _end_of_nested_comment(sql: str, position: int) -> int:
    """PostgreSQL's block comments nest."""
    depth = 1
    for edge in _COMMENT_EDGE.finditer(sql, position):
        depth += 1 if edge[0] == "/*" else -1
        if not depth:
            return edge.end()
    return len(sql)

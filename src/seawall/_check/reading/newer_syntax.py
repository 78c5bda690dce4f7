"""Parses code that was written for a newer Python than the one that runs the checker.

tree-sitter finds the constructs of 3.12 to 3.14, and they are restated in older syntax on the same lines. Python's own
parser still decides whether the file is valid.
"""

import ast
import re

import tree_sitter_python
from tree_sitter import Language, Node, Parser

_INTERPOLATED = re.compile(rb"r?[ft]r?['\"]", re.IGNORECASE)
_COMMENT_RUN = re.compile(r"^((?:[ \t]*(?:#.*)?\n){100,})((?:[ \t]*(?:#.*)?\n){20})", re.MULTILINE)
# One with three quotes may be the last line of a string.
_PLAIN_COMMENT = re.compile(r"^[ \t]*#(?!.*(\"{3}|'{3})).*", re.MULTILINE)


def parse_leniently(text: str) -> tuple[Node, bytes]:
    """The tree and its source. The grammar takes quadratic time over a run of comments, so long ones are thinned."""
    source = _COMMENT_RUN.sub(lambda run: _PLAIN_COMMENT.sub("", run[1]) + run[2], text).encode()
    return Parser(Language(tree_sitter_python.language())).parse(source).root_node, source


def lowered(text: str) -> str:
    root, source = parse_leniently(text)
    return (source[: root.start_byte] + _restate(root, source) + source[root.end_byte :]).decode()


def _restate(node: Node, source: bytes) -> bytes:
    original = source[node.start_byte : node.end_byte]
    if node.type in ("string", "concatenated_string"):
        strings = [node] if node.type == "string" else [part for part in node.children if part.type == "string"]
        interpolated = any(_INTERPOLATED.match(source, string.start_byte) for string in strings)
        return _as_sum(node, strings, source) if interpolated and not _parses(original) else original
    if node.type == "type_alias_statement" and re.match(rb"type\s+\w", original):
        return b"(0" + b"\n" * original.count(b"\n") + b")"
    parameters = node.child_by_field_name("type_parameters")
    caught = node.children_by_field_name("value") if node.type == "except_clause" else []
    pieces, position = [], node.start_byte
    for child in node.children:
        pieces.append(source[position : child.start_byte])
        position = child.end_byte
        if child == parameters:
            pieces.append(b" \\\n" * source.count(b"\n", child.start_byte, child.end_byte))
        elif len(caught) > 1 and child in caught:
            pieces += [b"(" * (child == caught[0]), _restate(child, source), b")" * (child == caught[-1])]
        else:
            pieces.append(_restate(child, source))
    return b"".join([*pieces, source[position : node.end_byte]])


def _parses(expression: bytes) -> bool:
    try:
        ast.parse(b"(" + expression + b")")
    except SyntaxError:
        return False
    return True


def _as_sum(node: Node, strings: list[Node], source: bytes) -> bytes:
    """An f-string or t-string as `("text" + [expression])`, which keeps its text and the calls inside it."""
    pieces, position = [b'(""'], node.start_byte
    for part in (part for string in strings for part in string.children):
        if part.type == "string_content":
            pieces.append(b"+" + repr(source[part.start_byte : part.end_byte].decode()).encode())
        elif expressions := _expressions(part):
            pieces.append(b"+[")
            for expression in expressions:
                lines = b"\n" * source.count(b"\n", position, expression.start_byte)
                pieces += [lines, b"(", _restate(expression, source), b"),"]
                position = expression.end_byte
            pieces.append(b"]")
    return b"".join([*pieces, b"\n" * source.count(b"\n", position, node.end_byte), b")"])


def _expressions(interpolation: Node) -> list[Node]:
    """`value` and `width`, for `{value:>{width}}`."""
    own, specifier = map(interpolation.child_by_field_name, ("expression", "format_specifier"))
    nested = [each for child in specifier.children for each in _expressions(child)] if specifier else []
    return [own, *nested] if own else []

"""Writes fixes into files. Every byte that a fix does not touch stays as it was, and a file is replaced in one step."""

import io
import os
import re
import shutil
import tempfile
import tokenize
from pathlib import Path

from seawall._check.edits import edited
from seawall._check.reading.sources import Unreadable, parse, read_bytes
from seawall._check.result import Patch

_LINE_END = re.compile(r"(\r\n|\r|\n)")


def fixed_bytes(patch: Patch, root: Path) -> bytes:
    """The file's new content, in its own encoding and with its own line endings. Raises `Unreadable` with the cause."""
    if not patch.file.path.resolve().is_relative_to(root.resolve()):
        raise Unreadable("it is outside the repository")
    raw = read_bytes(patch.file.path)
    try:
        encoding, _ = tokenize.detect_encoding(io.BytesIO(raw).readline)
        parts = _LINE_END.split(raw.decode(encoding))
        lines, endings = parts[::2], parts[1::2] or ["\n"]
        if lines != patch.file.lines:
            raise Unreadable("it changed while it was being checked")
        if "".join(parts).encode(encoding) != raw:
            raise Unreadable(f"its {encoding} text cannot be written back unchanged")
        for number, line in edited(lines, patch.edits).items():
            parts[2 * (number - 1)] = line.replace("\n", endings[min(number, len(endings)) - 1])
        text = "".join(parts)
        parse(_LINE_END.sub("\n", text))
        return text.encode(encoding)
    except (SyntaxError, ValueError) as error:
        raise Unreadable("the result would not be valid Python") from error


def write(path: Path, content: bytes) -> None:
    target = path.resolve()  # A link stays a link.
    if not os.access(target, os.W_OK):
        raise Unreadable("it is read-only")
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=".seawall-") as folder:
            draft, old = Path(folder, target.name), target.stat()
            draft.write_bytes(content)
            if (old.st_uid, old.st_gid) != (draft.stat().st_uid, draft.stat().st_gid):
                shutil.chown(draft, old.st_uid, old.st_gid)
            shutil.copymode(target, draft)
            draft.replace(target)
    except OSError as error:
        raise Unreadable(error.strerror) from error

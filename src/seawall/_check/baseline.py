"""The defects that a team has accepted for now, so that only new ones fail a build."""

import json
import os
import re
from pathlib import Path

from seawall._check import CannotCheck
from seawall._check.fingerprints import DIGITS
from seawall._check.reading.sources import TOO_DEEP, Unreadable, read_text
from seawall._check.result import Result

_VERSION = 1
"""Of the file's layout and of its fingerprints."""
_MOST_BYTES = 200_000_000

Entry = dict[str, str]


def read_baseline(file: Path) -> set[str]:
    """The fingerprints that it accepts."""
    return {entry["fingerprint"] for entry in _entries(file)}


def write_baseline(file: Path, result: Result, home: Path, checked: list[Path]) -> int:
    """Entries for files that this run did not read are kept. Returns how many entries there are."""
    skipped = {_from(home, each.path) for each in result.skipped}

    def was_read(entry: Entry) -> bool:
        path = Path(os.path.normpath(home / entry["path"]))
        return entry["path"] not in skipped and any(map(path.is_relative_to, checked))

    entries = [entry for entry in _entries(file) if not was_read(entry)] if file.exists() else []
    entries += [
        {"path": _from(home, each.path), "rule": each.rule, "fingerprint": each.fingerprint} for each in result.defects
    ]
    entries.sort(key=lambda entry: (entry["path"], entry["fingerprint"]))
    draft = file.with_name(file.name + ".new")
    try:
        draft.write_bytes(json.dumps({"version": _VERSION, "findings": entries}, indent=1).encode() + b"\n")
        draft.replace(file)
    except OSError as error:
        raise CannotCheck(f"{file}: {error.strerror}") from error
    return len(entries)


def _from(home: Path, path: str) -> str:
    return Path(os.path.relpath(path, home)).as_posix()


def _entries(file: Path) -> list[Entry]:
    document = _document(file)
    version = document.get("version")
    if type(version) is not int or version < 1:
        raise _damaged(file, f"its version must be a whole number, such as {_VERSION}")
    if version > _VERSION:
        raise CannotCheck(
            f"{file} is a version {version} baseline, and this Seawall reads version {_VERSION}; upgrade Seawall"
        )
    entries = document.get("findings")
    if not isinstance(entries, list):
        raise _damaged(file, "it has no list of findings")
    for number, entry in enumerate(entries, 1):
        if not _is_entry(entry):
            raise _damaged(file, f"entry {number} needs a path, a rule and a fingerprint of {DIGITS} hex digits")
    return entries


def _document(file: Path) -> dict[str, object]:
    try:
        document = json.loads(read_text(file, _MOST_BYTES))
    except Unreadable as error:
        raise CannotCheck(f"{file}: {error}") from error
    except json.JSONDecodeError as error:
        raise _damaged(file, f"line {error.lineno} is not JSON ({error.msg})") from error
    except ValueError as error:
        raise _damaged(file, "a number is too long") from error
    except RecursionError as error:
        raise _damaged(file, TOO_DEEP) from error
    return document if isinstance(document, dict) else {}


def _is_entry(entry: object) -> bool:
    match entry:
        case {"path": str(), "rule": str(), "fingerprint": str(fingerprint)}:
            return re.fullmatch(f"[0-9a-f]{{{DIGITS}}}", fingerprint) is not None
    return False


def _damaged(file: Path, cause: str) -> CannotCheck:
    return CannotCheck(
        f"{file} is a damaged baseline: {cause}. Mend or restore it, or delete it and run --write-baseline."
    )

"""For `--diff`: the project as an earlier commit had it, and which of today's findings were already there.

The commit's files are read from git's objects into a temporary folder, so the working tree and the index stay as they
are. Each old finding can answer for one of today's, wherever it has moved; a copy of it is therefore new.
"""

import os
import subprocess
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

from seawall._check import CannotCheck
from seawall._check.fingerprints import Site
from seawall._check.reading.files import is_wanted

_SETTINGS = (".toml", ".txt", ".lock", ".cfg", ".in", ".gitignore", "Pipfile", "script.py.mako")
_LINK, _SUBMODULE = b"120000", b"160000"
_GIT_SECONDS = 300

_CLOSEST_FIRST: tuple[Callable[[Site], Hashable], ...] = (
    lambda site: (site.path, site.owner, site.code),
    lambda site: (site.owner, site.code),  # Its file was renamed.
    lambda site: (site.path, site.owner, site.names, site.dependency),  # A literal in it changed.
    lambda site: (site.code, site.dependency),  # It moved to another function.
    lambda site: (site.path, site.owner, site.callee, site.dependency),  # Its options changed.
)


def _in_renamed_file(site: Site) -> Hashable:
    return site.owner, site.callee, site.dependency


def already_there(sites: Sequence[Site], earlier: Sequence[Site], home: Path) -> set[int]:
    """The positions in `sites` of those that have a counterpart in `earlier`. All are of one rule."""
    new, old = dict(enumerate(sites)), dict(enumerate(earlier))
    for key in (*_CLOSEST_FIRST, _in_renamed_file):
        if key is _in_renamed_file:  # So loose a likeness counts only if the old file is gone.
            old = {number: site for number, site in old.items() if not (home / site.path).exists()}
        free = defaultdict(list)
        for number, site in old.items():
            free[site.level, key(site)].append(number)
        for number, site in list(new.items()):
            if candidates := free[site.level, key(site)]:
                del new[number], old[candidates.pop()]
    return set(range(len(sites))) - new.keys()


@contextmanager
def checked_out(base: str, root: Path, warnings: list[str]) -> Iterator[Path]:
    """A folder that holds `root` as it was where the current branch left `base`."""
    try:
        commit = _git(root, "rev-parse", "--verify", "--end-of-options", f"{base}^{{commit}}").decode().strip()
    except CannotCheck as error:
        raise CannotCheck(f"--diff cannot find {base!r}; a shallow clone must fetch it first ({error})") from error
    try:
        commit = _git(root, "merge-base", commit, "HEAD").decode().strip()
    except CannotCheck:
        warnings.append(
            f"--diff sees no commit in common with {base}, and compares with its latest one; "
            "in a shallow clone, fetch more history"
        )
    with TemporaryDirectory(prefix="seawall-") as name:
        folder = Path(name).resolve() / root.name
        folder.mkdir(exist_ok=True)
        for link, target in _export(root, commit, folder):  # Links come last, so that no file is written through one.
            with suppress(OSError):
                if link.parent.resolve().is_relative_to(folder):
                    link.symlink_to(target)
        yield folder


def _export(repository: Path, commit: str, to: Path) -> list[tuple[Path, str]]:
    """Writes the files that the checker reads, and returns the links among them."""
    links, files = [], []
    for entry in filter(None, _git(repository, "ls-tree", "-r", "-z", commit).split(b"\0")):
        header, _, name = entry.partition(b"\t")
        (mode, _, digest), path = header.split(), Path(os.fsdecode(name))
        if ".." in path.parts or path.is_absolute():
            continue
        if mode == _SUBMODULE and (repository / path / ".git").exists():
            links += _export(repository / path, digest.decode(), to / path)
        elif mode != _SUBMODULE and (is_wanted(path.name) or path.name.endswith(_SETTINGS)):
            files.append((mode, digest, to / path))
    contents = _git(repository, "cat-file", "--batch", given=b"".join(digest + b"\n" for _, digest, _ in files))
    position = 0
    for mode, _, path in files:
        first = contents.index(b"\n", position) + 1
        if not (size := contents[position:first].split()[-1]).isdigit():
            raise CannotCheck(f"--diff: git does not have {path.name} as it was in {commit}; fetch that commit")
        content, position = contents[first : first + int(size)], first + int(size) + 1
        path.parent.mkdir(parents=True, exist_ok=True)
        if mode == _LINK:
            links.append((path, os.fsdecode(content)))
        else:
            path.write_bytes(content)
    return links


def _git(folder: Path, *arguments: str, given: bytes = b"") -> bytes:
    # A commit hook sets these for its own working folder, which need not be this one.
    environment = {name: value for name, value in os.environ.items() if name not in ("GIT_DIR", "GIT_WORK_TREE")}
    try:
        done = subprocess.run(
            ["git", *arguments], cwd=folder, env=environment, input=given, capture_output=True, timeout=_GIT_SECONDS
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise CannotCheck(f"git could not be run: {error}") from error
    if done.returncode:
        raise CannotCheck(f"git: {' '.join(done.stderr.decode(errors='replace').split())}")
    return done.stdout

"""Checks, at import, that another library still has the private names that an adapter relies on.

An override of a method that a library has renamed is never called, and nothing says so. Each adapter therefore keeps
its library's private names in one file, and that file calls `require` when it is imported.
"""

from importlib import metadata


class UnsupportedVersion(ImportError):
    """The installed release of a library lacks something that Seawall needs."""


def require(library: str, owner: object, *names: str) -> None:
    """Raise `UnsupportedVersion` unless `owner` has every one of `names`.

    `library` is the name that pip installs. For attributes that a constructor sets, pass an instance as `owner`.
    """
    missing = [name for name in names if not hasattr(owner, name)]
    if missing:
        owner_name = getattr(owner, "__name__", type(owner).__name__)
        raise unsupported(library, ", ".join(f"{owner_name}.{name}" for name in missing))


def unsupported(library: str, missing: str) -> UnsupportedVersion:
    """The error for a release of `library` that lacks what `missing` describes."""
    try:
        version = metadata.version(library)
    except metadata.PackageNotFoundError:
        version = "(version unknown)"
    return UnsupportedVersion(
        f"Seawall cannot protect {library} {version}, which has no {missing}. "
        f"Upgrade Seawall, or install a release of {library} that it supports."
    )

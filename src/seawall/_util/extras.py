"""`needs_extra`, which turns the import error of a missing optional library into the command that installs it."""

from collections.abc import Iterator
from contextlib import contextmanager


class MissingExtra(ModuleNotFoundError):
    """An optional library is not installed."""


@contextmanager
def needs_extra(extra: str) -> Iterator[None]:
    """Wrap the imports of an optional library, so that a failure gives the install line."""
    try:
        yield
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] == "seawall":
            raise
        raise MissingExtra(
            f"{error.name} is not installed. It comes with Seawall's {extra!r} extra: "
            f'pip install "path/to/seawall[{extra}]", where the path is your checkout of Seawall',
            name=error.name,
        ) from error

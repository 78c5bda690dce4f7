"""Follows an error to the errors that it wraps, however its library links them."""

from collections.abc import Iterator

DEEPEST_CAUSE = 16


def causes(error: BaseException) -> Iterator[BaseException]:
    """The error, and the errors that it wraps, outermost first."""
    for _ in range(DEEPEST_CAUSE):
        yield error
        # requests wraps in `args`, and urllib in `reason`.
        wrapped = error.__cause__ or getattr(error, "reason", None) or (error.args[0] if error.args else None)
        if not isinstance(wrapped, BaseException):
            return
        error = wrapped

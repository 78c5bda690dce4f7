"""The errors that Seawall itself raises. A dependency's own errors pass through as they are."""

from typing import Any

from seawall._calls.classify.retry_info import attributes_to_pickle


class SeawallError(Exception):
    """A call was refused or timed out. `dependency` is the name of the dependency, if it concerned one."""

    def __init__(self, message: str = "", *, dependency: str | None = None) -> None:
        super().__init__(message)
        self.dependency = dependency

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), self.args, attributes_to_pickle(self)


class Rejected(SeawallError):
    """Refused here, before anything was sent. `retry_after` is the seconds until another try makes sense."""

    reason = "rejected"

    def __init__(self, message: str = "", *, dependency: str | None = None, retry_after: float = 1.0) -> None:
        super().__init__(message, dependency=dependency)
        self.retry_after = retry_after


class CircuitOpen(Rejected):
    """The dependency has been failing, and is being left alone."""

    reason = "circuit_open"


class BulkheadFull(Rejected):
    """Too many calls to the dependency are under way."""

    reason = "bulkhead_full"


class RateLimited(Rejected):
    """The rate limit is used up."""

    reason = "rate_limited"


class AttemptTimeout(SeawallError, TimeoutError):
    """An attempt took longer than the dependency's `timeout`."""


class DeadlineExceeded(SeawallError, TimeoutError):
    """The caller's deadline, or the dependency's `total_timeout`, ran out."""


class ConfigError(ValueError):
    """The file that SEAWALL_CONFIG names, or a SEAWALL_ variable, holds a wrong setting."""

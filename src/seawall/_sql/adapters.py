"""What the end of a step on a connection tells the dependency, and whether the step may be made again.

Only statements and commits count as successes. A connection or a rollback that works between two statements that hang
would otherwise keep the breaker shut for good.
"""

from collections.abc import Callable

from seawall._calls.adapter import CallAdapter
from seawall._calls.classify.verdicts import CONFLICT, IGNORED, SUCCESS, Verdict
from seawall._calls.dependency import Dependency
from seawall._calls.errors import SeawallError
from seawall._sql.conflicts import is_callers_time_limit, is_conflict

OwnError = Callable[[SeawallError], Exception]
LostError = Callable[[ConnectionError], Exception]


class SqlAdapter(CallAdapter):
    def __init__(
        self, dependency: Dependency, own_error: OwnError, target: str, connection_error: LostError | None = None
    ) -> None:
        super().__init__(dependency, target=target, idempotent=False)
        # Connections, statements and commits share one breaker, since only the last two can close it.
        self.endpoint = "sql"
        self.plain_types = {type(None)}
        # Only a commit is an effect, and `commits.py` reports each one.
        self.has_effect = False
        self._own_error, self._connection_error = own_error, connection_error

    @property
    def endpoint_name(self) -> str:
        return "SQL"

    def judge_result(self, result: object) -> Verdict:
        return SUCCESS

    def judge_error(self, error: Exception) -> Verdict:
        if not isinstance(error, SeawallError) and is_conflict(error):
            return self.dependency._classifier.amend(error, CONFLICT)
        if not isinstance(error, SeawallError) and is_callers_time_limit(error):
            # It is shorter than our timeout, so it does not show that the server is too slow for other callers.
            return self.dependency._classifier.amend(error, CONFLICT._replace(timed_out=True))
        return super().judge_error(error)

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        return "only a whole transaction can be run again"

    def own_error(self, error: SeawallError) -> Exception:
        return self._own_error(error)

    def connection_error(self, error: ConnectionError) -> Exception:
        return error if self._connection_error is None else self._connection_error(error)


class ConnectAdapter(SqlAdapter):
    def __init__(self, dependency: Dependency, own_error: OwnError, connection_error: LostError | None) -> None:
        super().__init__(dependency, own_error, "connecting", connection_error)
        self.plain_types = set()

    def judge_result(self, result: object) -> Verdict:
        return IGNORED

    def judge_error(self, error: Exception) -> Verdict:
        return super().judge_error(error)._replace(unsent=True)

    def why_unsafe(self, end: object, verdict: Verdict) -> str | None:
        return None

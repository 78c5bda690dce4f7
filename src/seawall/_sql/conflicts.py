"""The errors by which a healthy database says: this transaction lost to another, so run all of it again."""

from seawall._calls.classify.classifier import causes
from seawall._calls.classify.known_errors import judge_if_known
from seawall._calls.classify.verdicts import CONFLICT

# By the package that defines the errors. aiomysql raises those of PyMySQL.
_MYSQL = {"pymysql", "MySQLdb"}
_SERVERS = _MYSQL | {"psycopg", "psycopg2", "asyncpg"}
_NO_SUCH_SAVEPOINT = 1305


def is_conflict(error: BaseException) -> bool:
    return any(_says_conflict(link) for link in causes(error))


def _says_conflict(error: BaseException) -> bool:
    package = type(error).__module__.partition(".")[0]
    if package in _MYSQL and error.args[:1] == (_NO_SUCH_SAVEPOINT,) and error.__context__ is not None:
        return is_conflict(error.__context__)  # the deadlock took it, and the rollback to it failed on the way out
    if package in _SERVERS:
        return judge_if_known(error) == CONFLICT
    # Where waiting would deadlock, SQLite says at once that it is busy.
    return getattr(error, "sqlite_errorname", "").startswith("SQLITE_BUSY")

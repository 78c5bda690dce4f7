"""Puts a SQLAlchemy engine under a dependency, so that no wait for the database outlasts the timeout or deadline.

`protect` (`_engines.py`) hands each connect, statement and commit of an engine to `seawall._sql`, which bounds it. A
single statement is never retried. `transaction` (`_transactions.py`) runs a whole function again after a deadlock or a
similar conflict, provided that nothing has committed.
"""

from seawall._util.extras import needs_extra

with needs_extra("sqlalchemy"):
    from seawall.sqlalchemy._engines import protect
    from seawall.sqlalchemy._transactions import transaction

__all__ = ["protect", "transaction"]

"""Put a SQLAlchemy engine under a dependency, so that no wait for the database outlasts the timeout or the deadline."""

from seawall._util.extras import needs_extra

with needs_extra("sqlalchemy"):
    from seawall.sqlalchemy._engines import protect
    from seawall.sqlalchemy._transactions import transaction

__all__ = ["protect", "transaction"]

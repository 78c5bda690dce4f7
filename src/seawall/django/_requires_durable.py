"""Imported first by each entry point that uses the store, so that a missing SQLAlchemy gives the install line."""

from seawall._util.extras import needs_extra

with needs_extra("django,durable"):
    import seawall.durable  # noqa: F401

"""Celery tasks that are sent if and only if a transaction commits, have their effect once, and keep a deadline."""

from seawall._util.extras import needs_extra

with needs_extra("celery"):
    from seawall.celery._outbox import Outbox
    from seawall.celery._tasks import Task

__all__ = ["Outbox", "Task"]

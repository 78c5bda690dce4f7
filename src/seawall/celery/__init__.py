"""Celery tasks that are sent if and only if a transaction commits, have their effect once, and keep a deadline.

`Outbox` (`_outbox.py`) stores a task's call as a message in the caller's transaction, and Seawall's worker hands it to
Celery's broker (`_sender.py`). That delivers at least once, so the `Task` class (`_tasks.py`) drops copies by writing a
deduplication record (`_deduplication.py`). With `once=True` the record commits with the task's own writes, and a second
task stores the result and starts the callbacks after that commit (`_follow_ups.py`).
"""

from seawall._util.extras import needs_extra

with needs_extra("celery"):
    from seawall.celery._outbox import Outbox
    from seawall.celery._tasks import Task

__all__ = ["Outbox", "Task"]

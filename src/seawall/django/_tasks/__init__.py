"""A backend for Django's tasks.

Enqueuing writes two rows in the caller's transaction: the task's result (`results.py`), and a message for the handler
of the task's queue (`handler.py`). A worker runs that handler like any other, so a task is retried, becomes a dead
letter and is replayed as a message is.
"""

import seawall.django._requires_durable  # noqa: F401

"""`Outbox`, which stores a Celery task's call as a message in the caller's transaction."""

import json
import uuid
from datetime import timedelta
from typing import Any

from celery import Celery
from celery.canvas import Signature
from kombu.utils import json as celerys_json

from seawall.celery import _private_names
from seawall.celery._sender import CelerySender
from seawall.celery._tasks import SENDING, outbox_stores
from seawall.durable import InvalidMessage, Store
from seawall.durable._store import AsyncTx, Tx, run_sync

# These options describe this process's connection, and mean nothing to the worker that sends the task.
_LOCAL_OPTIONS = ("producer", "publisher", "connection", "router", "retry", "retry_policy", "add_to_parent")


class Outbox:
    """Routes the topics `NAME.*` to the app's broker. `settings` are those of `Store.route`."""

    def __init__(self, app: Celery, store: Store, *, name: str = "celery", **settings: Any) -> None:
        if not isinstance(app, Celery):
            raise TypeError(f"tasks are sent to a Celery app, not to a {type(app).__name__}")
        self.app, self.store, self._name = app, store, name
        store.route(f"{name}.*", CelerySender(app), name=name, **{"concurrency": 50, **settings})
        outbox_stores.setdefault(app, store)

    def send(self, tx: Tx, signature: "Signature[Any]", *, key: str | None = None) -> Any:
        """Have `task.s(...)` sent if `tx` commits. Returns its `AsyncResult`, whose id every resend keeps."""
        if not isinstance(signature, Signature):
            raise TypeError(f"give the task with its arguments, as in task.s(7), not a {type(signature).__name__}")
        if signature.get("subtask_type"):
            raise TypeError(f"a {signature['subtask_type']} is not one message: send a task that starts it")
        args, kwargs, options = self._call(signature)
        task_id = str(options.pop("task_id", None) or uuid.uuid4())
        options["headers"] = {**options.get("headers", {}), SENDING: uuid.uuid4().hex}
        try:
            # Celery's encoding keeps a datetime, Decimal or UUID, as `delay()` does.
            data = json.loads(
                celerys_json.dumps({"task": signature.task, "args": args, "kwargs": kwargs, "options": options})
            )
        except (TypeError, ValueError, RecursionError) as error:
            raise InvalidMessage(f"the call of {signature.task} cannot be stored as JSON: {error}") from error
        self.store.publish(tx, f"{self._name}.{signature.task}", data, key=key, id=task_id)
        return self.app.AsyncResult(task_id)

    async def asend(self, tx: AsyncTx, signature: "Signature[Any]", *, key: str | None = None) -> Any:
        return await run_sync(tx, self.send, signature, key=key)

    def _call(self, signature: Any) -> tuple[Any, Any, dict[str, Any]]:
        """All that `apply_async` would settle now, since the worker that sends it need not know the task."""
        args, kwargs, options = signature.args, signature.kwargs, dict(signature.options)
        task: Any = self.app.tasks.get(signature.task)
        if task is not None:
            _private_names.check_arguments(task, args, kwargs)
            options["shadow"] = options.get("shadow") or task.shadow_name(args, kwargs, options)
            options = {**_private_names.default_options(task), **options}
            args, kwargs = _private_names.dump_models(task, args, kwargs)
        if parent := self.app.current_worker_task:
            options["parent_id"] = options.get("parent_id") or parent.request.id
            options["root_id"] = options.get("root_id") or parent.request.root_id or parent.request.id
        options["reply_to"] = options.get("reply_to") or self.app.thread_oid
        options["queue"] = getattr(options.get("queue"), "name", options.get("queue"))
        # Counted from now, and not from each resend.
        now = self.app.now()
        if countdown := options.pop("countdown", None):
            options["eta"] = now + timedelta(seconds=countdown)
        if isinstance(options.get("expires"), int | float):
            options["expires"] = now + timedelta(seconds=options["expires"])
        kept = {name: value for name, value in options.items() if value is not None and name not in _LOCAL_OPTIONS}
        return args, kwargs, kept

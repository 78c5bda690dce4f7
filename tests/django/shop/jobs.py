"""Tasks, on Django's own framework or on its backport. `script` holds the errors that the next attempts raise."""

import threading

import django
from django.db import transaction
from django.test import override_settings

from tests.django.shop.models import Order

if django.VERSION >= (6, 0):
    from django import tasks
    from django.tasks import exceptions, signals
else:
    import django_tasks as tasks
    from django_tasks import exceptions, signals

__all__ = ["exceptions", "signals", "tasks"]

script = []
go_on = threading.Event()


def settings(**options):
    backend = {"BACKEND": "seawall.django.tasks.Backend", "QUEUES": ["default", "slow"]}
    return override_settings(TASKS={"default": backend | {"OPTIONS": {"BACKOFF": 0.005, **options}}})


with settings():

    @tasks.task
    def place(note, *, times=1):
        Order.objects.create(note=note * times)
        if script:
            raise script.pop(0)
        return {"note": note}

    @tasks.task(takes_context=True)
    async def place_two(context):
        await Order.objects.acreate(note=f"attempt {context.attempt}")
        await place.aenqueue(f"after attempt {context.attempt}")
        if context.attempt == 1:
            raise KeyError
        return context.task_result.status

    @tasks.task
    def unstorable():
        Order.objects.create(note="rolled back")
        return object()

    @tasks.task
    def hang():
        go_on.wait(60)

    @tasks.task
    def count_by_id():
        return {Order.objects.create(id=7, note="kept").id: 1}

    @tasks.task
    def place_with_a_failing_callback():
        Order.objects.create(note="kept")
        transaction.on_commit(lambda: 1 / 0)

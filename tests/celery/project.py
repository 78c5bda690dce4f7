"""What the real worker runs: the example from the docs, and tasks that misbehave."""

import os
import signal
from pathlib import Path

from billing import app, book, store, tasks  # noqa: F401
from celery import group
from sqlalchemy import text

import seawall.celery
from seawall.durable import Store

app.conf.result_backend = os.environ["BROKER_URL"]
app.conf.result_extended = True


def write(task, cents):
    task.tx.execute(text("INSERT INTO ledger VALUES (:cents)"), {"cents": cents})


@app.task(bind=True, once=True, store=store, autoretry_for=[KeyError], default_retry_delay=0)
def flaky(self, cents):
    write(self, cents)
    if self.request.retries == 0:
        raise self.retry()
    if self.request.retries == 1:
        return self.retry(throw=False)
    if self.request.retries == 2:
        raise KeyError
    return "done"


@app.task(bind=True, once=True, store=store, default_retry_delay=0)
def dies(self, cents):
    write(self, cents)
    if not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)


@app.task(bind=True, once=True, store=store)
def counted(self, cents):
    with open(f"runs-{self.request.id}", "a") as runs:
        runs.write("x")
    write(self, cents)
    return cents


@app.task(bind=True, once=True, store=store, deadline=300, time_limit=5000)
def idle_limit(self):
    return self.tx.scalar(text("SHOW idle_in_transaction_session_timeout"))


@app.task(deadline=300)
def time_left():
    return seawall.time_left()


@app.task
def echo(value):
    return repr(value)


@app.task(bind=True, default_retry_delay=0)
def plain(self, name):
    with open(name, "a") as runs:
        runs.write(str(self.request.retries))
    if not self.request.retries:
        raise self.retry()


@app.task(bind=True, once=True, store=store)
def replaced(self, cents):
    write(self, cents)
    raise self.replace(counted.s(cents))


@app.task(bind=True, once=True, store=store)
def fans_out(self, cents):
    raise self.replace(group(counted.s(cents), counted.s(cents)))


# Its database is down until its folder is made.
late_store = Store("sqlite:///late/marks.db")


@app.task(once=True, store=late_store, max_retries=0, default_retry_delay=0.1)
def patient():
    return "ran"


@app.task(store=late_store, max_retries=0, default_retry_delay=0.1)
def plain_and_patient():
    return "ran"


class Doomed(seawall.celery.Task):
    """The first run of each call is killed `when` it says, before or after its commit, or else never commits."""

    def _new_transaction(self, store, timeout):
        transaction = super()._new_transaction(store, timeout)
        if self.request.called_directly:  # the follow-up is asking
            return transaction
        commit, grave, when = transaction.commit, Path(f"died-{self.request.id}"), self.request.kwargs["when"]

        def die():
            if when == "never":
                raise ConnectionError("the commit failed")
            if when == "after":
                commit()
            grave.touch()
            os.kill(os.getpid(), signal.SIGKILL)

        if not grave.exists():
            transaction.commit = die
        return transaction


@app.task(base=Doomed, bind=True, once=True, store=store, default_retry_delay=0)
def doomed(self, cents, when, replace=False):
    write(self, cents)
    if replace:
        raise self.replace(logged.s(cents))
    return cents


@app.task
def logged(value):
    with open(f"logged-{value}", "a") as runs:
        runs.write("x")
    return value

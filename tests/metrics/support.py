import contextlib
import os
import subprocess
import sys
import urllib.error
import urllib.request

from prometheus_client import generate_latest

from seawall._metrics.scrape import Samples
from seawall.durable import Saga, StepFailed


def page(metrics):
    return generate_latest(metrics.registry).decode()


def scrape(metrics):
    return Samples.parse(page(metrics))


def call(dependency, error=None, **options):
    """One call, whose every attempt raises `error` if there is one."""

    def work():
        if error:
            raise error

    with contextlib.suppress(Exception):
        dependency.call(work, idempotent=True, thread=False, **options)


def get(url):
    try:
        with urllib.request.urlopen(url, timeout=30) as response:
            return response.read().decode()
    except urllib.error.HTTPError as error:
        with error:
            return str(error.code)


def run(*arguments, cwd=None, **variables):
    command, env = [sys.executable, "-m", "seawall", *map(str, arguments)], os.environ | variables
    return subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=120)


def saga_that_gets_stuck():
    def refuse(context):
        raise StepFailed("no stock")

    def break_down(context):
        raise ConnectionError("https://bank.example/refund?token=s3cret")

    saga = Saga("checkout")
    saga.step("charge", lambda context: None, undo=break_down, undo_attempts=1)
    return saga.step("reserve", refuse, undo=None)

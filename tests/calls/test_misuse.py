import asyncio
import contextlib
import dataclasses
import functools
import inspect
import math
import pickle
import subprocess
import sys
from datetime import timedelta

import pytest

import seawall
from seawall import Breaker, Bulkhead, Consecutive, Dependency, FailureCount, FailureRate, Fallback, Retry
from seawall._util.extras import needs_extra

billing = Dependency("billing", timeout=1)

SETTINGS = [
    (functools.partial(Dependency, "billing"), "timeout"),
    (functools.partial(Dependency, "billing", timeout=1), "total_timeout"),
    *((Retry, name) for name in ("attempts", "base", "cap", "budget", "jitter")),
    *((Breaker, name) for name in ("trip", "open_for", "probes")),
    *((Bulkhead, name) for name in ("limit", "max_wait")),
    (Consecutive, "failures"),
    *((FailureCount, name) for name in ("failures", "window")),
    *((FailureRate, name) for name in ("rate", "min_calls", "window")),
    *((functools.partial(Fallback, key=str, stale_for=1), name) for name in ("stale_for", "max_entries")),
]


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "1", True])
@pytest.mark.parametrize(("make", "name"), SETTINGS)
def test_a_bad_setting_is_refused_by_name(make, name, value):
    with pytest.raises((ValueError, TypeError), match=name):
        make(**{name: value})


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Dependency("", timeout=1), "name"),
        (lambda: Dependency("a\nb", timeout=1), "name"),
        (lambda: Dependency("a", timeout=1, retry=3), r"seawall.Retry\(...\) or None"),
        (lambda: Dependency("a", timeout=1, transient=["503"]), "transient"),
        (lambda: Dependency("a", timeout=1, classify=1), "classify"),
        (lambda: Bulkhead(queue=-1), "queue"),
        (lambda: Fallback(), "needs"),
        (lambda: Fallback(stale_for=1), "key="),
        (lambda: Fallback(default=1, call=int), "not both"),
        (lambda: seawall.deadline(math.nan), "deadline"),
        (lambda: billing.protect(idempotent=True)(lambda: 1), "thread=True.*thread=False"),
        (lambda: billing.protect(idempotent=True, thread=True)(asyncio.sleep), "is async"),
        (lambda: billing.protect(idempotent="no", thread=False)(int), "idempotent"),
        (lambda: billing.protect(idempotent=True, thread=False, fallback=[])(int), "Fallback"),
        (lambda: billing.protect(idempotent=True, thread=False, fallback=Fallback(call=asyncio.sleep))(int), "async"),
        (lambda: billing.protect(idempotent=True, thread=False)(staticmethod(int)), "above protect"),
        (lambda: billing.call(asyncio.sleep, 0, idempotent=True, thread=False), "acall"),
        (lambda: billing.call(lambda: asyncio.sleep(0), idempotent=True, thread=False), "unprotected"),
        (lambda: billing.call(7, idempotent=True, thread=False), "uncalled"),
        (lambda: asyncio.run(billing.acall(int, idempotent=True, thread=False)), "thread=True"),
    ],
)
def test_misuse_is_refused_with_the_cause(make, words):
    with pytest.raises((ValueError, TypeError), match=words):
        make()
    assert billing.stats().in_flight == 0


def generator():
    yield


async def async_generator():
    yield


@pytest.mark.parametrize("function", [generator, async_generator, contextlib.contextmanager(generator)])
def test_generators_are_refused_at_decoration(function):
    with pytest.raises(TypeError, match="is a generator"):
        billing.protect(idempotent=True)(function)


def test_settings_are_frozen_and_take_timedeltas():
    dependency = Dependency("billing", timeout=timedelta(seconds=2), retry=Retry(base=timedelta(milliseconds=5)))
    assert (dependency.timeout, dependency.settings.retry.base) == (2, 0.005)
    for owner, name in ((dependency.settings.retry, "base"), (dependency, "timeout"), (dependency.stats(), "calls")):
        with pytest.raises((dataclasses.FrozenInstanceError, AttributeError)):
            setattr(owner, name, 1)


def test_protect_keeps_the_signature_and_works_on_methods():
    class Account:
        @billing.protect(idempotent=True)
        async def balance(self, currency: str = "EUR") -> str:
            """What is owed."""
            return currency

    assert inspect.iscoroutinefunction(Account.balance)
    assert str(inspect.signature(Account().balance)) == "(currency: str = 'EUR') -> str"
    assert (Account.balance.__doc__, asyncio.run(Account().balance(currency="USD"))) == ("What is owed.", "USD")


def test_call_passes_arguments_on():
    assert billing.call(int, "ff", base=16, idempotent=True, thread=False) == 255


def test_types_are_kept(tmp_path):
    (tmp_path / "user.py").write_text(
        """
from typing import assert_type
import seawall

billing = seawall.Dependency("billing", timeout=1)

@billing.protect(idempotent=True)
async def balance(account: str) -> int: return 1
def plain(account: str) -> bytes: return b""

async def use() -> None:
    assert_type(await balance("a"), int)
    assert_type(await billing.acall(balance, "a", idempotent=True), int)
    assert_type(await billing.acall(plain, "a", idempotent=True, thread=True), bytes)
    assert_type(billing.call(plain, "a", idempotent=True, thread=False), bytes)
    await balance(1)  # type: ignore[arg-type]
    billing.call(plain, 1, idempotent=True, thread=False)  # type: ignore[arg-type]
    billing.protect()  # type: ignore[call-arg]
"""
    )
    command = [sys.executable, "-m", "mypy", "--strict", "--follow-imports=silent", "user.py"]
    run = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=170)
    assert run.returncode == 0, run.stdout


@pytest.mark.parametrize(
    "error", [seawall.CircuitOpen("a", dependency="b", retry_after=3), seawall.AttemptTimeout("a")]
)
def test_our_errors_cross_process_boundaries(error):
    copy = pickle.loads(pickle.dumps(error))
    assert (type(copy), str(copy), vars(copy)) == (type(error), "a", vars(error))


def test_the_core_imports_only_the_standard_library_and_starts_no_thread():
    script = """
import sys, threading
before = set(sys.modules)
import seawall, seawall.testing, seawall.asgi, seawall.events
[getattr(seawall, name) for name in seawall.__all__]
seawall.Dependency("billing", timeout=1)
packages = {name.partition(".")[0] for name in set(sys.modules) - before}
print(sorted(packages - sys.stdlib_module_names), threading.active_count())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "['seawall'] 1\n"


def test_a_missing_extra_gives_the_install_line():
    with pytest.raises(ImportError, match=r'pip install "path/to/seawall\[redis\]"'), needs_extra("redis"):
        import no_such_library  # noqa: F401

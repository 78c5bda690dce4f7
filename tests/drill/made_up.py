"""Runs with known answers, for testing what is made of them."""

from seawall._drill.comparison import compare
from seawall._drill.load import RequestSample, evenly
from seawall._drill.measures import StackRun
from seawall._drill.scale import Scale
from seawall._drill.scenarios import Trial

SLOW = Trial("slow", Scale())  # healthy until 2 s, broken until 7 s, watched until 15 s
FLAKY = Trial("flaky", Scale())
OVERLOAD = Trial("overload", Scale(), 5)


def run_of(stack, trial, fate=lambda due: (200, 0.05), *, attempts=lambda due: 1, lag=0.0, **notes):
    """`fate` gives each request's status and latency, and `attempts` how often it reached the dependency."""
    dues = list(evenly((trial.onset, 80), (trial.end - trial.onset, trial.rate)))
    samples = [RequestSample(due, lag, latency, status) for due in dues for status, latency in [fate(due)]]
    return StackRun(stack, samples, [due for due in dues for _ in range(attempts(due))], **notes)


def storm(**seawall):
    """A stack that never recovers, beside one that is back 1.5 s after the mend."""
    sunk = run_of(
        "tenacity", SLOW, lambda due: (200, 0.05) if due < 2 else (None, 3.5), attempts=lambda due: 1 if due < 2 else 6
    )
    saved = run_of("Seawall", SLOW, lambda due: (503, 0.002) if 2 <= due < 8.5 else (200, 0.05), **seawall)
    return compare(SLOW, [sunk, saved])


def flood():
    """A service that answers everything too late, beside one that serves one request in five and refuses the rest."""
    sunk = run_of("unprotected", OVERLOAD, lambda due: (200, 0.05 if due < 2 else 0.9))
    saved = run_of(
        "Seawall", OVERLOAD, lambda due: (200, 0.2) if due < 2 or round(500 * due) % 5 == 0 else (503, 0.001)
    )
    return compare(OVERLOAD, [sunk, saved])

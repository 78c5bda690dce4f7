"""`reset`, which clears the state of module-level objects, so that one test's open breaker cannot fail the next."""

from seawall._calls import dependency, overrides, trail
from seawall._calls.rate_limiter import limiter
from seawall._server import admission
from seawall._util import events


def reset() -> None:
    """Put every dependency, rate limiter and middleware in this process back to new, and lift every override."""
    for override in overrides.overrides():
        override.lift()
    trail.forget_degraded()
    forget_history()


def forget_history() -> None:
    """Drop all that has been counted or timed. What a test has set up, such as a script of faults, stays."""
    for each in dependency.dependencies():
        script = each._state.intercept
        each.reset()
        each._state.intercept_with(script)
    limiter.reset_all()
    admission.reset_all()
    events.reset_log_quota()

"""Dependencies are module-level objects, so one test's open breaker would otherwise fail the next test."""

from seawall.calls import dependency, events, limiter, overrides, trail
from seawall.serving import admission


def reset() -> None:
    """Put every dependency, rate limiter and middleware in this process back to new, and lift every override."""
    for override in overrides.overrides():
        override.lift()
    trail.forget_degraded()
    forget_history()


def forget_history() -> None:
    """Drop all that has been counted or timed. What a test has set up, such as a script of faults, stays."""
    for each in dependency.dependencies():
        script = each.guard.intercept
        each.reset()
        each.guard.intercept_with(script)
    limiter.reset_all()
    admission.reset_all()
    events.reset_log_quota()

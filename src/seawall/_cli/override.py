"""`seawall override`: what an engineer on call types to overrule the breakers of a whole fleet."""

import contextlib
import difflib
from datetime import timedelta
from typing import TYPE_CHECKING, cast, get_args

import click

from seawall._calls.overrides import Action, Override
from seawall._cli._listing import print_listing
from seawall._cli._loading import CannotRun
from seawall._cli._store import json_option, print_json
from seawall._util.durations import parse_duration
from seawall._util.text import describe_error, printable

if TYPE_CHECKING:
    from seawall.redis import FleetOverrides


@click.command()
@click.argument("dependency", required=False)
@click.argument("action", required=False, type=click.Choice([*get_args(Action), "lift"], case_sensitive=False))
@click.option("--for", "lasting", metavar="DURATION", help="How long it lasts, such as 10m; at most 7 days.")
@click.option("--reason", help="Why. Every process logs it.")
@click.option("--redis", "url", metavar="URL", envvar="SEAWALL_REDIS", required=True, show_envvar=True)
@click.option("--prefix", default="seawall", show_default=True, help="The prefix that the services follow.")
@json_option
def command(
    dependency: str | None,
    action: str | None,
    lasting: str | None,
    reason: str | None,
    url: str,
    prefix: str,
    as_json: bool,
) -> None:
    """Force a breaker, or switch retries off, across the fleet.

    With no arguments, or `list`, it shows the overrides in force.
    """
    if action is None and dependency not in (None, "list"):
        raise click.UsageError("say what to do: open, closed, no-retry or lift")
    if action not in (None, "lift") and not (lasting and reason):
        raise click.UsageError('an override needs an expiry and a reason, as in --for 10m --reason "..."')
    from seawall.redis import FleetOverrides  # isort: skip - first, so that a missing extra is named
    from redis import RedisError

    try:
        with contextlib.closing(FleetOverrides(url, prefix=prefix)) as fleet:
            if dependency and action == "lift":
                if not fleet.lift(dependency):
                    hint = _nearest(dependency, [override.dependency for override in fleet.in_force()])
                    raise click.ClickException(f"{dependency!r} has no override.{hint}")
            elif dependency and action and lasting and reason:
                fleet.set(dependency, cast(Action, action), lasting=parse_duration(lasting), reason=reason)
                _warn_if_unknown(fleet, dependency)
            _show(fleet.in_force(), as_json)
    except ValueError as error:
        raise CannotRun(printable(str(error))) from error
    except RedisError as error:
        raise CannotRun(f"Redis failed: {describe_error(error)}") from error


def _warn_if_unknown(fleet: "FleetOverrides", dependency: str) -> None:
    known = fleet.known_dependencies()
    if dependency not in known:
        hint = _nearest(dependency, known)
        click.echo(f"Set, but no process that follows this Redis has a dependency {dependency!r}.{hint}", err=True)


def _nearest(dependency: str, names: list[str]) -> str:
    return "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(dependency, names, n=1))


def _show(overrides: list[Override], as_json: bool) -> None:
    if as_json:
        fields = ("dependency", "action", "seconds_left", "reason")
        print_json([{field: getattr(each, field) for field in fields} for each in overrides])
    elif overrides:
        rows = [[o.dependency, o.action, timedelta(seconds=round(o.seconds_left)), o.reason] for o in overrides]
        print_listing(["Dependency", "Override", "Left", "Reason"], rows)
    else:
        click.echo("No override is in force.")

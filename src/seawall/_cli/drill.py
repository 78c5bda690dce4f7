"""`seawall drill`: break the dependencies of the user's own service, or with no command run the built-in drills."""

import asyncio
import contextlib
import math
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from seawall._cli._loading import CannotRun
from seawall._drill.errors import DrillError
from seawall._drill.scale import Scale
from seawall._drill.scenarios import SCENARIOS
from seawall._drill.service.settings import FAULTS, USUAL_DELAY, USUAL_RATE, USUAL_WAIT, DrillSettings
from seawall._util.durations import parse_duration

_MISSED = 1
_COMMAND = "seawall.drill.command"
_DEFAULT = Scale()
_BUILT_IN_OPTIONS = ("svg", "call_time", "callers")
_SERVICE_OPTIONS = (
    *("gets", "probes", "plan", "rate", "timeout", "within"),
    *("slow_by", "only", "allow", "allow_libraries", "log"),
)


def _listing(names: dict[str, str]) -> str:
    return "\n".join(f"  {name:<9} {what}" for name, what in names.items())


_HELP = f"""Break the dependencies of your service, one at a time, and see what its users get.

\b
  seawall drill hang --get http://127.0.0.1:8000/cart -- gunicorn app:app

\b
With no FAULT named, all of these run. The dependency:
{_listing(FAULTS)}

\b
With no COMMAND, the drill runs servers of its own, with Seawall and
without it. Each of these takes about 40 s, and slow is the default:
{_listing(SCENARIOS)}

The exit status is 0 if every target was met, 1 if one was missed, and 2 if the drill could not run.
"""


class _Number(click.FloatRange):
    name = "number"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        number: float = super().convert(value, param, ctx)
        if math.isnan(number):
            self.fail(f"{value} is not a number.", param, ctx)
        return number


class _Duration(click.FloatRange):
    """Seconds, or a number with its unit, as `seawall run` takes it."""

    name = "duration"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> float:
        try:
            seconds: float = super().convert(parse_duration(str(value)), param, ctx)
        except ValueError as error:
            self.fail(str(error), param, ctx)
        return seconds


class _WithCommand(click.Command):
    """click drops `--`, and could then not tell the faults from the words of the service's command."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if "--" in args:
            place = args.index("--")
            args, ctx.meta[_COMMAND] = args[:place], tuple(args[place + 1 :])
        return super().parse_args(ctx, args)


def _writable(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    """Find out now, not after minutes of drilling."""
    if path is not None and not path.exists() and not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
        raise click.BadParameter(f"{click.format_filename(path.parent)!r} is not a folder that can be written to.")
    return path


_FILE = click.Path(dir_okay=False, readable=False, writable=True, path_type=Path)
_PLAN = click.Path(exists=True, dir_okay=False, path_type=Path)


@click.command("drill", cls=_WithCommand, help=_HELP, context_settings={"show_default": True})
@click.argument("names", metavar="[FAULT]... [-- COMMAND]", nargs=-1)
@click.option("--get", "gets", metavar="URL", multiple=True, help="A route to load. Repeat it for more.")
@click.option("--probe", "probes", metavar="URL", multiple=True, help="A health probe, which should stay up.")
@click.option("--plan", type=_PLAN, help="A TOML file of routes, with methods, headers and bodies.")
@click.option("--rate", type=_Number(1, 50), default=USUAL_RATE, help="Requests a second to each route.")
@click.option("--timeout", type=_Duration(0.1, 120), help="Drill again under `seawall run` with this timeout.")
@click.option("--within", type=_Duration(0.1, 120), help=f"How long a user waits: --timeout, or else {USUAL_WAIT:g} s.")
@click.option("--slow-by", type=_Duration(0.001, 120), default=USUAL_DELAY, help="How late a slow reply is.")
@click.option("--only", metavar="HOST:PORT", multiple=True, help="Break only this dependency.")
@click.option("--allow", metavar="HOST[:PORT]", multiple=True, help="Let the service reach this remote dependency.")
@click.option(
    "--allow-library", "allow_libraries", metavar="NAME", multiple=True, help="Let this client connect unrestrained."
)
@click.option("--log", type=_FILE, callback=_writable, help="Keep the service's output in this file.")
@click.option("--fault-for", type=_Duration(0.5, 600), help="How long a fault lasts.")
@click.option("--watch-for", type=_Duration(1, 600), help="How long to watch for recovery.")
@click.option("--json", "as_json", is_flag=True, help="Print the results as JSON.")
@click.option("--html", type=_FILE, callback=_writable, help="Also write one self-contained page.")
@click.option("--svg", type=_FILE, callback=_writable, help="Built-in: also write the charts alone.")
@click.option("--call-time", type=_Duration(0.001, 1), default=_DEFAULT.call_time, help="Built-in: a call's length.")
@click.option("--callers", type=click.IntRange(1, 8), default=_DEFAULT.callers, help="Built-in: copies of each caller.")
@click.pass_context
def command(context: click.Context, /, names: tuple[str, ...], **options: Any) -> None:
    if sys.platform == "win32":
        raise click.UsageError("The drill needs Linux, macOS or WSL.")
    with _ending_in_order():
        if service := context.meta.get(_COMMAND):
            _refuse_options(context, _BUILT_IN_OPTIONS, "is only for the built-in drills, which take no command.")
            met = _drill_service(service, _chosen(names, FAULTS), options)
        else:
            _refuse_options(context, _SERVICE_OPTIONS, "needs the command that starts your service, after --.")
            met = _drill_built_in(_chosen(names, SCENARIOS), options)
    sys.exit(0 if met else _MISSED)


def _refuse_options(context: click.Context, names: Sequence[str], why: str) -> None:
    for option in context.command.params:
        if option.name in names and context.get_parameter_source(option.name) is not ParameterSource.DEFAULT:
            raise click.UsageError(f"{option.opts[0]} {why}")


def _chosen(names: Sequence[str], choices: dict[str, str]) -> tuple[str, ...]:
    for name in names:
        if name.lower() not in choices:
            raise click.UsageError(f"{name!r} is not one of {', '.join(map(repr, choices))}.")
    return tuple(dict.fromkeys(name.lower() for name in names))


def _drill_service(service: tuple[str, ...], faults: tuple[str, ...], options: dict[str, Any]) -> bool:
    from seawall._cli._drill_service import drill_service
    from seawall._drill.service.plan import routes_from

    routes = routes_from(options["gets"], options["probes"], options["plan"], options["rate"])
    as_given = ("timeout", "slow_by", "fault_for", "watch_for", "allow", "allow_libraries", "only")
    within = options["within"] or options["timeout"] or USUAL_WAIT
    settings = DrillSettings(service, faults or tuple(FAULTS), within, **{name: options[name] for name in as_given})
    return drill_service(settings, routes, as_json=options["as_json"], html=options["html"], log=options["log"])


def _drill_built_in(names: tuple[str, ...], options: dict[str, Any]) -> bool:
    from seawall._cli._drill_built_in import drill_built_in

    fault_for, watch_for = options["fault_for"] or _DEFAULT.fault_for, options["watch_for"] or _DEFAULT.watch_for
    scale = Scale(options["call_time"], options["callers"], fault_for, watch_for)
    return drill_built_in(names, scale, as_json=options["as_json"], html=options["html"], svg=options["svg"])


@contextlib.contextmanager
def _ending_in_order() -> Iterator[None]:
    """Turn errors and signals into exit statuses, after the servers have been stopped."""
    handler_before = signal.signal(signal.SIGTERM, _exit_in_order)
    try:
        yield
    except BrokenPipeError:
        raise  # click ends quietly
    except (DrillError, OSError) as error:
        raise CannotRun(str(error)) from error
    except KeyboardInterrupt:
        click.echo("Stopped.", err=True)
        sys.exit(128 + signal.SIGINT)
    finally:
        signal.signal(signal.SIGTERM, handler_before)


def _exit_in_order(number: int, frame: object) -> None:
    """An orderly exit gives the terminal its cursor back. Raised inside a task, it would print a traceback."""
    try:
        asyncio.get_running_loop().call_soon_threadsafe(sys.exit, 128 + number)
    except RuntimeError:
        sys.exit(128 + number)

"""`seawall explain`: prints each dependency's settings in force, where they came from, and any contradictions."""

import contextlib
import math
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

import click
from rich.markup import escape

from seawall._calls.deadline_only import has_own_timeout
from seawall._calls.dependency import Dependency, dependencies
from seawall._calls.errors import ConfigError
from seawall._cli._explain_findings import RequestTimeouts, findings, unmatched_settings
from seawall._cli._explain_proposal import propose
from seawall._cli._explain_settings import exactly, settings_of, worst_case
from seawall._cli._loading import CannotRun, load_module
from seawall._cli._store import json_option, print_json, print_table
from seawall._metrics.scrape import Samples, ScrapeFailed, ScrapeTarget
from seawall._server.admission import admissions
from seawall._util import validation
from seawall._util.durations import parse_duration
from seawall._util.text import printable

_GUESSES = "These timeouts are guesses: nothing was measured. Give --metrics URL for proposals from real latencies."


@click.command()
@click.argument("modules", metavar="MODULE...", nargs=-1, required=True)
@click.option("--metrics", "urls", metavar="URL", multiple=True, help="Propose timeouts from this metrics page.")
@click.option("--request-timeout", metavar="TIME", help="How long a request has, if no middleware here says so.")
@click.option("--strict", is_flag=True, help="Exit with 1 if there is a contradiction.")
@json_option
def command(
    modules: tuple[str, ...], urls: tuple[str, ...], request_timeout: str | None, strict: bool, as_json: bool
) -> None:
    """Show each dependency's settings in force, its worst case, and what contradicts what.

    It imports MODULE, so run it with the service's environment.
    """
    try:
        asked = None if request_timeout is None else validation.seconds("it", parse_duration(request_timeout))
    except ValueError as error:
        raise CannotRun(f"--request-timeout is wrong: {error}") from None
    try:
        with contextlib.redirect_stdout(sys.stderr):  # what the service prints as it starts is no part of the report
            loaded = [load_module(name.partition(":")[0]) for name in modules]
            servers = _request_timeouts(loaded) if asked is None else [RequestTimeouts("the service", asked, {})]
        every = dependencies()
        unmatched = unmatched_settings(every)
    except ConfigError as error:
        raise CannotRun(printable(str(error))) from None
    if not every:
        raise CannotRun(f"importing {', '.join(modules)} makes no seawall.Dependency: name a module that does")
    samples = _measurements(urls) if urls else None
    reports = [_report(dependency, every, servers, samples) for dependency in every]
    if as_json:
        print_json({"dependencies": reports, "unmatched_settings": unmatched, "measured": bool(urls)})
    else:
        for report in reports:
            _print(report)
        for each in unmatched:
            hint = f" Did you mean {each['nearest']!r}?" if each["nearest"] else ""
            _say(f"{each['source']} has settings for {each['name']!r}, which is no dependency here.{hint}", "yellow")
        if not servers:
            _say("No middleware was found. Give --request-timeout to compare the timeouts with a request's.")
        if not urls:
            _say(_GUESSES)
    if strict and any(report["contradictions"] for report in reports):
        raise SystemExit(1)


def _request_timeouts(modules: Sequence[ModuleType]) -> list[RequestTimeouts]:
    # Starlette and FastAPI make their middleware only when the first request comes.
    apps = [
        each for module in modules for each in vars(module).values() if hasattr(type(each), "build_middleware_stack")
    ]
    for app in apps:
        app.middleware_stack = app.middleware_stack or app.build_middleware_stack()
    found = [
        RequestTimeouts(
            each.name,
            each.timeout,
            {route_config.route: route_config.timeout for route_config in each.route_configs[1:]},
        )
        for each in admissions()
    ]
    return list({repr(each): each for each in sorted(found, key=repr)}.values())


def _measurements(urls: Sequence[str]) -> Samples:
    try:
        return Samples.combined(target.scrape() for target in ScrapeTarget.distinct(urls))
    except (ScrapeFailed, ValueError) as failure:
        raise CannotRun(str(failure)) from None


def _report(
    dependency: Dependency, every: Sequence[Dependency], servers: Sequence[RequestTimeouts], samples: Samples | None
) -> dict[str, Any]:
    found = findings(dependency, every, servers)
    request = max((server.timeout for server in servers), default=math.inf)
    proposal = None if samples is None else propose(samples, dependency.name)
    if proposal and proposal.timeout and proposal.timeout >= request:
        proposal = proposal._replace(why=f"{proposal.why}; that does not fit in a request's {exactly(request)}")
    return {
        "name": dependency.name,
        "settings": [setting._asdict() for setting in settings_of(dependency)],
        "has_own_timeout": has_own_timeout(dependency),
        "worst_case": worst_case(dependency.settings)._asdict() | {"request_timeout": request if servers else None},
        "contradictions": [finding.text for finding in found if finding.contradiction],
        "notes": [finding.text for finding in found if not finding.contradiction],
        "proposal": proposal and proposal._asdict(),
    }


def _print(report: dict[str, Any]) -> None:
    def origin(setting: dict[str, Any]) -> str:
        return str(setting["source"]) + (f" (the code has {setting['in_code']})" if setting["in_code"] else "")

    def attempts(count: int) -> str:
        return f"{count} attempt{'s' * (count > 1)}"

    rows = [[f"  {setting['name']}", setting["value"], origin(setting)] for setting in report["settings"]]
    print_table([escape(printable(report["name"])), "In force", "From"], rows)
    worst, proposal = report["worst_case"], report["proposal"]
    request = worst["request_timeout"]
    sooner = (
        f" Inside a request, its {exactly(request)} end it sooner." if request and request < worst["seconds"] else ""
    )
    if report["has_own_timeout"]:
        longest = f"{attempts(worst['attempts'])} and {exactly(worst['seconds'])}"
        waits = {"for it to recover": worst["wait_for_recovery"], "for a slot": worst["wait_for_a_slot"]}
        queues = " and ".join(f"{exactly(seconds)} {what}" for what, seconds in waits.items() if seconds)
        _say(f"  Worst case: {longest}, {'once admitted' if queues else 'all waits included'}.{sooner}")
        if queues:
            _say(f"  Before that, and within its deadline, a call may wait {queues}.")
        _say(f"  If it hangs: {attempts(worst['attempts_if_hung'])} in {exactly(worst['seconds_if_hung'])}.")
    else:
        in_request = f", up to {exactly(request)} in a request" if request else ""
        _say(f"  Worst case: all the time that its caller has left{in_request}.")
    for text in report["contradictions"]:
        _say(f"  Contradiction: {text}.", "red")
    for text in report["notes"]:
        _say(f"  Note: {text}.", "yellow")
    if proposal and proposal["timeout"]:
        _say(f"  Proposed timeout: {exactly(proposal['timeout'])} ({proposal['why']}).", "green")
    elif proposal:
        _say(f"  No timeout is proposed: {proposal['why']}.")
    click.echo()


def _say(line: str, colour: str | None = None) -> None:
    click.secho(printable(line), fg=colour)

"""`seawall run`: starts a command with the hook that protects it, and then gets out of the way."""

import json
import os
import socket
import sys
from collections.abc import Sequence
from typing import Any

import click

from seawall._cli._loading import CannotRun
from seawall._cli._supervising import supervise
from seawall._startup import launch
from seawall._util.durations import parse_duration
from seawall.auto import _hook, _settings


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--timeout", required=True, metavar="DURATION", help="How long callers wait for a request, such as 10.")
@click.option(
    "--route",
    "routes",
    multiple=True,
    metavar="PATTERN=DURATION",
    help='Another timeout for some paths, or none: "/reports/*=60", "GET /events=none".',
)
@click.option("--observe-only", is_flag=True, help="Change nothing, and print what would have been done.")
@click.option("--metrics", metavar="ADDRESS", help="Serve Prometheus metrics at this port or HOST:PORT.")
@click.option("--redis", metavar="URL", envvar="SEAWALL_REDIS", show_envvar=True, help="Follow the overrides there.")
@click.argument("words", metavar="-- COMMAND...", nargs=-1, required=True, type=click.UNPROCESSED)
def command(
    timeout: str,
    routes: Sequence[str],
    observe_only: bool,
    metrics: str | None,
    redis: str | None,
    words: Sequence[str],
) -> None:
    """Run a service with deadlines, breakers and load shedding, without editing it.

    \b
    seawall run --timeout 10 -- gunicorn app:app
    """
    try:
        options: dict[str, Any] = {
            "timeout": parse_duration(timeout),
            "routes": dict(map(_route, routes)),
            "observe_only": observe_only,
            "metrics": metrics,
            "redis": redis or None,
        }
        address = _settings.from_command(options).metrics
        launch.check_command(words)
    except (ValueError, launch.CannotStart) as error:
        raise CannotRun(str(error)) from None
    if address is not None:
        _check_free(*address)

    def environment(marker: str | None) -> dict[str, str]:
        text = json.dumps({**options, "pid": os.getpid(), "marker": marker})
        return launch.environment(_hook.__name__, {**os.environ, _hook.OPTIONS_VARIABLE: text})

    try:
        if os.name == "posix" and launch.is_python(words[0]):
            # The service takes this process's place, so signals and the exit status need no forwarding.
            os.execvpe(words[0], list(words), environment(None))
        sys.exit(supervise(words, environment))
    except OSError as error:
        raise CannotRun(f"{words[0]} could not be started: {error.strerror}") from None


def _route(text: str) -> tuple[str, float | None]:
    pattern, equals, limit = text.rpartition("=")
    if not equals:
        raise ValueError(f'--route is like "/reports/*=60" or "GET /events=none", not {text!r}')
    return pattern.strip(), None if limit.strip().lower() == "none" else parse_duration(limit)


def _check_free(host: str, port: int) -> None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        raise CannotRun(f"--metrics cannot listen at {host}:{port}: {error.strerror}") from None
